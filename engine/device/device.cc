#include "engine/device/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "engine/device/gpu_runtime.h"
#include "host/host.h"
#include "zerod/error.h"

namespace zerod {
namespace {

// Until this, LibTorch's allocator for the device has no statistics.
c10::DeviceIndex Started(c10::Device device) {
  at::globalContext().lazyInitDevice(device.type());
  return device.has_index() ? device.index() : at::accelerator::getDeviceIndex();
}

}  // namespace

c10::Device ChooseDevice(std::string_view requested, int local_rank, const GpuList& list) {
  const int count = static_cast<int>(list.gpus.size());
  if (requested == "cpu" || (requested == "auto" && count == 0)) return c10::kCPU;
  int index = count == 0 ? 0 : local_rank % count;
  std::string_view number = requested;
  if (requested != "auto" && requested != "cuda" &&
      (!absl::ConsumePrefix(&number, "cuda:") || !absl::SimpleAtoi(number, &index) || index < 0)) {
    throw UsageError(absl::StrCat("the device '", requested, "' is not auto, cpu, cuda or cuda:N"));
  }
  if (index >= count) {
    throw UsageError(absl::StrCat(
        "cannot use ", requested, ": ",
        count == 0 ? list.why_none : absl::StrCat("the last GPU here is cuda:", count - 1)));
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

c10::Device ChooseDevice(std::string_view requested, int local_rank) {
  return ChooseDevice(requested, local_rank, requested == "cpu" ? GpuList() : ListGpus());
}

void UseDevice(c10::Device device) {
  if (device.is_cuda()) at::accelerator::setDeviceIndex(Started(device));
}

void Synchronize(c10::Device device) {
  if (device.is_cuda()) at::accelerator::synchronizeDevice(Started(device));
}

std::string DescribeDevice(c10::Device device) {
  if (!device.is_cuda()) return device.str();
  const Gpu gpu = ListGpus().gpus.at(Started(device));
  return absl::StrFormat("%s (%s, capability %.1f, %.1f GiB)", device.str(), gpu.name,
                         gpu.capability / 10.0, static_cast<double>(gpu.memory_bytes) / 0x1p30);
}

at::Tensor AllocatePinned(int64_t bytes, c10::Device device) {
  constexpr int64_t kAlignment = 256;
  if (!device.is_cuda()) {
    const at::Tensor raw = at::empty(bytes + kAlignment, at::kByte);
    return raw.narrow(0, -reinterpret_cast<intptr_t>(raw.data_ptr()) & (kAlignment - 1), bytes);
  }
  Started(device);  // LibTorch takes no memory for pinned before it.
  c10::DataPtr block = gpu_runtime::AllocatePinned(bytes, device);
  void* const data = block.get();
  const c10::DeleterFnPtr deleter = block.get_deleter();
  return at::for_blob(data, bytes)
      .context(block.release_context(), deleter)
      .options(at::kByte)
      .make_tensor();
}

void MakeDeterministic(c10::Device device) {
  if (!device.is_cuda()) return;
  // With several streams, cuBLAS repeats itself only if each has a workspace of a fixed size.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::Context& context = at::globalContext();
  // Attention's backward, among others, then adds in a fixed order and not with atomics.
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  // That mode would also fill every new tensor with NaN, at the cost of a pass over it.
  context.setDeterministicFillUninitializedMemory(false);
  context.setDeterministicCuDNN(true);
  context.setBenchmarkCuDNN(false);
  context.setSDPUseCuDNN(false);  // Its backward has no such order.
}

DeviceMemory MeasureMemory(c10::Device device) {
  if (!device.is_cuda()) {
    const int64_t now = ResidentBytes();
    const int64_t peak = std::max(now, PeakResidentBytes());
    return {InspectHost().memory_bytes, SpareMemoryBytes(), now, now, peak, peak};
  }
  const c10::DeviceIndex index = Started(device);
  const auto [free, total] = at::accelerator::getMemoryInfo(index);
  const auto stats = at::accelerator::getDeviceStats(index);
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {.total = static_cast<int64_t>(total),
          .free = static_cast<int64_t>(free),
          .allocated = stats.allocated_bytes[kAll].current,
          .reserved = stats.reserved_bytes[kAll].current,
          .peak_allocated = stats.allocated_bytes[kAll].peak,
          .peak_reserved = stats.reserved_bytes[kAll].peak};
}

void ResetPeakMemory(c10::Device device) {
  if (device.is_cuda()) at::accelerator::resetPeakStats(Started(device));
}

// Only the caching allocator has a type for it.
bool IsOutOfMemory(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    return true;
  }
  constexpr std::string_view kSigns[] = {"out of memory", "can't allocate memory",
                                         "CUBLAS_STATUS_ALLOC_FAILED"};
  return std::ranges::any_of(
      kSigns, [&](std::string_view sign) { return absl::StrContains(error.what(), sign); });
}

std::optional<std::string> StickyError(c10::Device device) {
  return device.is_cuda() ? gpu_runtime::StickyError(device) : std::nullopt;
}

}  // namespace zerod
