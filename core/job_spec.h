#ifndef ZEROD_CORE_JOB_SPEC_H_
#define ZEROD_CORE_JOB_SPEC_H_

#include <cstdint>
#include <optional>
#include <string>

#include "core/config.h"

namespace zerod {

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
  int workers = 1;
  int threads = 1;

  bool operator==(const JobSpec&) const = default;
};

}  // namespace zerod

#endif  // ZEROD_CORE_JOB_SPEC_H_
