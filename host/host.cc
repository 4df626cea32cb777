#include "host/host.h"

#include <sched.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

bool HasFastBf16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") || __builtin_cpu_supports("amx-bf16");
#elif defined(__aarch64__)
  constexpr uint64_t kHwcap2Bf16 = 1 << 14;
  return (getauxval(AT_HWCAP2) & kHwcap2Bf16) != 0;
#else
  return false;
#endif
}

// Stops at "max", which means no limit.
std::vector<int64_t> ReadNumbers(const fs::path& file) {
  std::ifstream stream(file);
  return {std::istream_iterator<int64_t>(stream), {}};
}

// The number after `key` in a file of keys and numbers.
std::optional<int64_t> ReadField(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  int64_t value = 0;
  for (std::string word; stream >> word;) {
    if (word == key && stream >> value) return value;
  }
  return std::nullopt;
}

template <typename T>
void Tighten(std::optional<T>& limit, int64_t value) {
  if (value > 0 && (!limit || value < *limit)) limit = static_cast<T>(value);
}

void ReadGroup(const fs::path& group, CgroupLimits& limits) {
  std::vector<int64_t> quota = ReadNumbers(group / "cpu.max");  // The quota, then its period.
  for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
    for (const int64_t number : ReadNumbers(group / name)) quota.push_back(number);
  }
  if (quota.size() == 2 && quota[0] > 0 && quota[1] > 0) {
    Tighten(limits.cores, std::max<int64_t>(quota[0] / quota[1], 1));
  }
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (const int64_t bytes : ReadNumbers(group / name)) {
      int64_t used = 0;
      for (const char* key : {"anon", "shmem", "total_rss", "total_shmem"}) {
        used += ReadField(group / "memory.stat", key).value_or(0);
      }
      Tighten(limits.memory_bytes, bytes);
      Tighten(limits.spare_memory_bytes, std::max<int64_t>(bytes - used, 1));
    }
  }
}

CgroupLimits OwnLimits() {
  std::ifstream membership("/proc/self/cgroup");
  return ReadCgroupLimits("/sys/fs/cgroup",
                          std::string(std::istreambuf_iterator<char>(membership), {}));
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& mount, std::string_view membership) {
  CgroupLimits limits;
  for (const std::string_view line : absl::StrSplit(membership, '\n')) {
    // NUMBER:CONTROLLERS:PATH. Version 1 mounts each set of controllers in a folder of its name.
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    fs::path group = mount / fields[1];
    ReadGroup(group, limits);
    for (const fs::path& name : fs::path(fields[2]).relative_path())
      ReadGroup(group /= name, limits);
  }
  return limits;
}

int64_t SpareMemoryBytes() {
  const int64_t available = ReadField("/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  return std::min(available, OwnLimits().spare_memory_bytes.value_or(available));
}

// Unlike getrusage(), this does not count what the parent held before exec.
int64_t PeakResidentBytes() { return ReadField("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

int64_t ResidentBytes() { return ReadField("/proc/self/status", "VmRSS:").value_or(0) * 1024; }

Host InspectHost() {
  const CgroupLimits limits = OwnLimits();
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return {.cores = std::max(1, std::min(cores, limits.cores.value_or(cores))),
          .memory_bytes = std::min(memory, limits.memory_bytes.value_or(memory)),
          .fastest_precision = HasFastBf16() ? Precision::kBf16 : Precision::kFp32};
}

}  // namespace zerod
