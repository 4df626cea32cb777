#include "job/prepare/job_gpus.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "job/prepare/program_query.h"

namespace zerod {
namespace {

constexpr int kLeastFp8Capability = 89;

// The second file is that of Windows' subsystem for Linux.
bool MayHaveGpus() {
  if (const auto visible = FindVariable(kVisibleGpusVariable)) return !visible->empty();
  return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

}  // namespace

absl::Status FindGpus(TrainOptions& options) {
  if (options.device == "cpu" || (options.device == "auto" && !MayHaveGpus())) {
    return absl::OkStatus();
  }
  ZEROD_ASSIGN_OR_RETURN(Catalog catalog, QueryProgram(options.rank_program, {}));
  options.gpus = std::move(catalog.gpus);
  if (!options.gpus.gpus.empty() || options.device == "auto") return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--device cuda: ", options.gpus.why_none, ". To do without, use --device cpu."));
}

void PlanForGpus(const TrainOptions& options, ConfigRequest& request) {
  const std::vector<Gpu>& gpus = options.gpus.gpus;
  if (gpus.empty()) return;
  // A cluster's worker sees only its own GPU, and each of its neighbours has one too.
  const int count = options.workers_on_host.value_or(static_cast<int>(gpus.size()));
  request.gpu_host = {.gpus = count, .memory_bytes = request.device_memory_bytes};
  request.device_memory_bytes = std::ranges::min(gpus, {}, &Gpu::memory_bytes).memory_bytes;
  request.workers = request.workers_per_device = options.workers.value_or(count);
  request.fastest_precision = Precision::kBf16;
}

std::string DescribeWorkers(const TrainOptions& options, int workers, int threads) {
  const std::vector<Gpu>& gpus = options.gpus.gpus;
  if (gpus.empty()) {
    return absl::StrCat(Counted(workers, "worker"), " of ", Counted(threads, "thread"));
  }
  std::set<std::string> names;
  for (int i = 0; i < workers && i < std::ssize(gpus); ++i) names.insert(gpus[i].name);
  const bool shared = !options.workers_on_host && workers > std::ssize(gpus);
  return absl::StrCat(Counted(workers, "worker"),
                      shared ? absl::StrCat(" sharing ", gpus.size(), " ") : " on ",
                      absl::StrJoin(names, " and "));
}

std::string DescribeFp8(const TrainOptions& options) {
  const std::vector<Gpu>& gpus = options.gpus.gpus;
  if (gpus.empty()) return " with FP8 (emulated on CPUs)";
  const bool native =
      std::ranges::min(gpus, {}, &Gpu::capability).capability >= kLeastFp8Capability;
  return native ? " with FP8" : " with FP8 (emulated on this GPU)";
}

}  // namespace zerod
