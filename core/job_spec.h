// What a job is, as its ranks are told it.

#ifndef ZEROD_CORE_JOB_SPEC_H_
#define ZEROD_CORE_JOB_SPEC_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/config/config.h"

namespace zerod {

// Before a name, in place of a model's or data's path: one that a rank program has registered.
inline constexpr char kRegisteredPrefix[] = "registered:";
// The key, beside a job's description, under which a manifest keeps the changes of the learning
// rate.
inline constexpr char kLrJournalKey[] = "lr_journal";

// A job with every choice made. Paths are absolute, as the workers see them.
struct JobSpec {
  std::string config_json;  // For ParseConfig(). It means the same on any number of workers.
  std::string model_dir;
  bool from_scratch = false;
  std::string token_cache;  // The data, for TokenCache::Open().
  std::string out_dir;
  Precision export_precision = Precision::kFp32;
  int64_t steps = 0;
  std::optional<int64_t> row_limit;  // See BatchPlan.
  bool shuffle = true;
  int workers = 1;  // The greatest number.
  int threads = 1;
  int64_t checkpoint_every = 0;     // Steps between two saves. 0: not by steps.
  double checkpoint_seconds = 600;  // The longest time between two saves. 0: not by time.
  int keep_checkpoints = 2;
  // What tells this job from another. Each checkpoint's manifest has a copy, as its `job`, so that
  // a folder is complete without the database. "model_config" and "data_fingerprint" are among it.
  std::map<std::string, std::string> description;
  std::string eval_cache;  // The evaluation's data, like `token_cache`. Empty: no evaluation.
  int64_t eval_every = 0;  // Steps between two evaluations. 0: only after the last.
  int min_workers = 0;     // 0: it starts on all of `workers`, and goes on with any number.
  std::string device;      // "cpu" or "cuda". Empty: any.
  // Names in a worker's own rank program. With the first, model_dir and token_cache may be empty.
  std::string registered_model;
  std::string registered_data;
  std::string trace_file;  // Where the ranks write a trace of their steps. Empty: none.

  bool operator==(const JobSpec&) const = default;
};

}  // namespace zerod

#endif  // ZEROD_CORE_JOB_SPEC_H_
