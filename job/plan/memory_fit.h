// Whether a job fits in its workers' memory, and what would make it.

#ifndef ZEROD_JOB_PLAN_MEMORY_FIT_H_
#define ZEROD_JOB_PLAN_MEMORY_FIT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/config/config.h"
#include "core/config/flat_json.h"
#include "job/plan/memory_estimate.h"
#include "job/plan/resolve_config.h"

namespace zerod {

struct MemoryFit {
  WorkerMemory needed;
  std::optional<int64_t> available;  // To each worker on its device, if that is known.
  bool on_gpu = false;
  std::optional<int64_t> host_available;  // To each worker on a GPU, for what it offloads.

  int64_t device_bytes() const { return needed.total() - (on_gpu ? needed.offloaded : 0); }
  bool fits_host() const { return !host_available || needed.offloaded <= *host_available; }
  bool fits() const { return (!available || device_bytes() <= *available) && fits_host(); }
};

// Of `config`, with the request's model, rows, workers and memory.
MemoryFit MeasureFit(const ConfigRequest& request, TrainConfig config);

enum class Offload { kNone, kHost, kDisk };

// `config` at another stage, with all the offload that the stage has.
TrainConfig WithLayout(TrainConfig config, int stage, Offload offload);

// What nobody has set, and may be changed to save memory.
struct OpenChoices {
  bool stage = false;
  bool micro_batch = false;
};

// Raises the stage, and then halves the micro-batch, until the job fits. If it never does, the
// values are left at the least memory.
absl::Status FitInMemory(const ConfigRequest& request, OpenChoices open, FlatJson& values,
                         std::vector<std::string>& warnings);

// InvalidArgument if the job does not fit, with the numbers and the flags that would make it.
absl::Status RequireFit(const ConfigRequest& request, const TrainConfig& config);

// For a worker that ran out of memory with `available` bytes: what it needs, and flags that would
// make it fit.
std::string ExplainOutOfMemory(const ConfigRequest& request, TrainConfig config, int64_t available);

// "1.25 GiB".
std::string FormatGiB(int64_t bytes);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_MEMORY_FIT_H_
