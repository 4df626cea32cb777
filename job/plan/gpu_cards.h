// The GPUs that `zerod plan --gpu` knows by name.

#ifndef ZEROD_JOB_PLAN_GPU_CARDS_H_
#define ZEROD_JOB_PLAN_GPU_CARDS_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "host/gpu.h"

namespace zerod {

// `name` is such as "h100" or "RTX 4090". InvalidArgument lists the known ones.
absl::StatusOr<Gpu> FindGpuCard(std::string_view name);

}  // namespace zerod

#endif  // ZEROD_JOB_PLAN_GPU_CARDS_H_
