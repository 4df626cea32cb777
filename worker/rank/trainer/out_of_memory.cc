#include "worker/rank/trainer/out_of_memory.h"

#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "core/job_spec.h"
#include "data/token_cache.h"
#include "engine/check.h"
#include "engine/device/device.h"
#include "job/plan/memory_fit.h"
#include "models/hf/added_tokens.h"
#include "models/hf/model_folder.h"

namespace zerod {

void ExplainIfOutOfMemory(const Job& job, const std::exception& error) {
  const at::Device device = job.world().device();
  const std::string_view what = error.what();
  const std::string_view cause = what.substr(0, what.find('\n'));
  // Beside a GPU it may be the host that is full, and then the advice would be wrong. The GPU's
  // errors name CUDA or CUBLAS.
  if (!IsOutOfMemory(error) || (!device.is_cpu() && !absl::StrContains(cause, "CU"))) return;

  const BuiltInSpec& spec = *job.spec().built_in();  // No other job gets this far.
  ConfigRequest request{
      .config_text = job.config(),
      .from_scratch = spec.from_scratch,
      .only_evaluates = job.spec().only_evaluates,
      .workers = job.world().size(),
      .model = WithJobsTokens(ValueOrThrow(ReadModelSpec(spec.files_dir())), spec),
      .longest_row = ValueOrThrow(TokenCache::Open(spec.token_cache)).longest_row()};
  if (!device.is_cpu()) request.gpu_host = ConfigRequest::GpuHost{};
  const DeviceMemory memory = MeasureMemory(device);
  throw Error(
      c10::str("out of memory on ", device, ": ",
               ExplainOutOfMemory(request, ValueOrThrow(ParseConfig(job.config(), request.workers)),
                                  memory.reserved + memory.free),
               ". The allocator said: ", cause));
}

}  // namespace zerod
