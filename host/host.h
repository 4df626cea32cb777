// What this machine gives this process.

#ifndef ZEROD_HOST_HOST_H_
#define ZEROD_HOST_HOST_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "core/config/config.h"

namespace zerod {

struct Host {
  int cores = 1;             // Within the affinity mask and the control group's quota.
  int64_t memory_bytes = 0;  // The total, within the control group's limit.
  Precision fastest_precision = Precision::kFp32;
};

Host InspectHost();

// What could be allocated now without swapping or passing the control group's limit.
int64_t SpareMemoryBytes();
// What this process holds in memory, and the most that it has held.
int64_t ResidentBytes();
int64_t PeakResidentBytes();

struct CgroupLimits {
  std::optional<int> cores;
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> spare_memory_bytes;  // The limit, less what cannot be dropped.
};

// The tightest limits on the way from `mount` down to the group that `membership`, the text of
// /proc/self/cgroup, names. It reads both versions of control groups.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& mount, std::string_view membership);

}  // namespace zerod

#endif  // ZEROD_HOST_HOST_H_
