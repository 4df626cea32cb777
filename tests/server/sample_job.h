#ifndef ZEROD_TESTS_SERVER_SAMPLE_JOB_H_
#define ZEROD_TESTS_SERVER_SAMPLE_JOB_H_

#include <cmath>
#include <cstdint>

#include "rpc/convert.h"

namespace zerod {

// Two workers with a micro-batch each, in fp16 from a scale of 256 that halves on each overflow.
inline v1::JobSpec SampleSpec(int64_t steps) {
  return ToProto(
      JobSpec{.workload = BuiltInSpec{.model_dir = "/model", .token_cache = "/tokens"},
              .config_json = R"({"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1,
                         "optimizer": {"type": "AdamW", "params": {"lr": 0.5}},
                         "fp16": {"enabled": true, "initial_scale_power": 8, "hysteresis": 1}})",
              .steps = steps,
              .out_dir = "/out",
              .workers = 2});
}

inline v1::RankId SampleRank(int rank, int64_t generation = 1) {
  v1::RankId id;
  id.set_job_id("1");
  id.set_generation(generation);
  id.set_rank(rank);
  return id;
}

inline StepReport SampleReport(int rank, int64_t step, double loss = 1, bool overflow = false) {
  StepReport report{.step = step, .losses = {{.micro_batch = rank, .loss = loss}}};
  report.squared_norm.Add(overflow ? HUGE_VAL : 1);
  return report;
}

}  // namespace zerod

#endif  // ZEROD_TESTS_SERVER_SAMPLE_JOB_H_
