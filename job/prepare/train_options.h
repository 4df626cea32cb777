// What a job's preparation starts from.

#ifndef ZEROD_JOB_PREPARE_TRAIN_OPTIONS_H_
#define ZEROD_JOB_PREPARE_TRAIN_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/config/config.h"
#include "core/job_spec.h"
#include "data/data_request.h"
#include "host/gpu.h"
#include "job/plan/resolve_config.h"
#include "rpc/lease.h"

namespace zerod {

// The most workers that `zerod train` starts on one machine.
inline constexpr int kMostLocalWorkers = 256;

// The flags of `zerod train`, as typed. docs/cli.md describes them.
struct TrainOptions {
  // What FindRegistered() has learned of the names in `model`, `data` and `eval_data`.
  struct Registered {
    ProgramSpec names;
    int64_t rows = 0;
    std::string fingerprint;
  };

  enum class Implementation { kAuto, kNative, kTransformers };

  bool evaluates() const { return eval_data || eval_fraction; }
  bool keeps_best() const { return keep_best || patience; }

  std::string model;
  std::optional<std::string> revision;
  Implementation implementation = Implementation::kAuto;
  bool trust_remote_code = false;
  std::string adapter;
  std::vector<std::string> add_tokens;
  std::string data;
  std::vector<std::string> more_data;  // Each further --data.
  std::vector<double> data_weights;
  std::string out;
  std::optional<std::string> config;
  std::vector<std::string> overrides;
  ConfigFlags flags;
  std::optional<int> workers;
  std::optional<int> threads;
  std::string device = "auto";
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<int64_t> seq_len;
  bool no_shuffle = false;
  bool no_packing = false;
  DataFormat data_format = DataFormat::kAuto;
  ColumnNames columns;
  std::optional<std::string> chat_template;
  std::string template_kwargs;
  std::string split;
  std::optional<std::string> eval_data;
  std::string eval_split;
  std::optional<int64_t> eval_every;
  std::optional<double> eval_fraction;
  bool keep_best = false;
  std::optional<int> patience;
  bool only_evaluates = false;  // On `data`.
  bool from_scratch = false;
  bool no_merge = false;
  Precision export_precision = Precision::kFp32;
  std::optional<int64_t> checkpoint_every;
  std::optional<double> checkpoint_seconds;
  std::optional<int> keep_checkpoints;
  std::optional<std::string> trace;
  int64_t replicate_every = kReplicateAuto;
  std::optional<int64_t> stall_seconds;
  // Those that share the cores. By default all of `workers`, as with `zerod train`.
  std::optional<int> workers_on_host;
  std::string rank_program;
  std::optional<Registered> registered;
  GpuList gpus;  // From FindGpus(). None: the job runs on CPUs.
  Lease lease;

  // For job.json: the flags that were given, but for those that only change the config.
  struct Given {
    std::string name;
    std::string type;  // As --help shows it. Empty if it takes no value.
    std::vector<std::string> values;
  };
  std::vector<Given> given;
  std::string recorded;  // That part of the job.json that --job names, as JSON.
};

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_TRAIN_OPTIONS_H_
