#include "worker/selftest/machine.h"

#include <ATen/Version.h>
#include <gnu/libc-version.h>
#include <sys/utsname.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "engine/device/device.h"
#include "engine/kernels/cpu/targets.h"
#include "host/host.h"
#include "host/version.h"
#include "worker/selftest/group.h"
// After targets.h.
#include "hwy/targets.h"

namespace zerod::selftest {
namespace {

double Gib(int64_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

// From the first line "key : value" of a file in /proc.
std::string ProcValue(const char* file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key)) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "unknown";
}

// Those that steer the libraries.
std::string Variables() {
  constexpr std::string_view kPrefixes[] = {
      "ATEN_CPU_", "CUBLAS_", "CUDA_VISIBLE_DEVICES=", "CUDA_LAUNCH_",  "GLOO_",
      "NCCL_",     "OMP_",    "PYTORCH_ALLOC_",        "PYTORCH_CUDA_", "TORCH_NCCL_"};
  std::string text;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (std::ranges::any_of(kPrefixes, [&](auto prefix) { return variable.starts_with(prefix); })) {
      absl::StrAppend(&text, text.empty() ? "" : " ", variable);
    }
  }
  return text;
}

}  // namespace

std::vector<Fact> DescribeHost() {
  utsname system{};
  uname(&system);
  const Host host = InspectHost();
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;  // The lowest bit is the best.
  std::vector<Fact> facts = {
      {"build",
       absl::StrCat(VersionLine("zerod"), ", LibTorch " TORCH_VERSION ", compiler " __VERSION__)},
      {"system", absl::StrFormat("%s %s on %s, glibc %s", system.sysname, system.release,
                                 system.machine, gnu_get_libc_version())},
      {"cpu", absl::StrFormat("%s, %d cores, %.1f GiB", ProcValue("/proc/cpuinfo", "model name"),
                              host.cores, Gib(host.memory_bytes))},
      {"instruction set",
       absl::StrFormat("%s in zerod's kernels, %s in LibTorch's; bf16 products are %s",
                       hwy::TargetName(targets & -targets), at::get_cpu_capability(),
                       host.fastest_precision == Precision::kBf16 ? "native" : "widened")}};
  if (!Variables().empty()) facts.push_back({"environment", Variables()});
  return facts;
}

std::vector<Fact> DescribeGpus() {
  const GpuList list = ListGpus();
  std::vector<Fact> facts;
  if (const std::string libraries = DescribeGpuLibraries(); !libraries.empty()) {
    facts.push_back({"GPU libraries", libraries});
    facts.push_back({"driver", ProcValue("/proc/driver/nvidia/version", "NVRM version")});
  }
  if (list.gpus.empty()) facts.push_back({std::string(kNoGpuFact), list.why_none});
  for (size_t i = 0; i < list.gpus.size(); ++i) {
    const Gpu& gpu = list.gpus[i];
    facts.push_back({absl::StrCat("cuda:", i),
                     absl::StrFormat("%s, capability %d.%d, %d multiprocessors, %.1f GiB", gpu.name,
                                     gpu.capability / 10, gpu.capability % 10, gpu.multiprocessors,
                                     Gib(gpu.memory_bytes))});
  }
  return facts;
}

}  // namespace zerod::selftest
