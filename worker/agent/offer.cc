#include "worker/agent/offer.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "core/version.h"
#include "host/environment.h"
#include "host/gpu.h"
#include "host/host.h"
#include "host/python.h"
#include "host/sandbox/confine.h"
#include "host/subprocess.h"
#include "job/prepare/program_query.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// A job may name a root as the operator did, or as it really is.
void ListRoots(const std::vector<std::string>& given, const std::vector<fs::path>& real,
               google::protobuf::RepeatedPtrField<std::string>& out) {
  for (size_t i = 0; i < given.size(); ++i) {
    out.Add(std::string(real[i]));
    if (IsUrl(given[i])) continue;
    fs::path typed = fs::absolute(given[i]).lexically_normal();
    if (!typed.has_filename()) typed = typed.parent_path();
    if (typed != real[i]) out.Add(std::string(typed));
  }
}

// None means the CPU. Without a query, one that is named by its number is taken on trust.
absl::StatusOr<std::vector<int>> ChooseGpus(const OfferFlags& flags, const GpuList& list) {
  const std::string_view device = flags.device;
  const int usable = static_cast<int>(list.gpus.size());
  std::vector<int> chosen;
  if (device == "cpu") return chosen;
  int number = 0;
  std::string_view rest = device;
  const bool one = absl::ConsumePrefix(&rest, "cuda:") && absl::SimpleAtoi(rest, &number);
  if ((!one && device != "auto" && device != "cuda") || number < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("--device: '", device, "' is not auto, cpu, cuda or cuda:N"));
  }
  if (device != "auto" && number >= usable && !(one && flags.no_query)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--device ", device, ": ",
        usable == 0 ? list.why_none : absl::StrCat("the last GPU here is cuda:", usable - 1)));
  }
  if (one) return std::vector{number};
  chosen.resize(usable);
  std::iota(chosen.begin(), chosen.end(), 0);
  return chosen;
}

// Numbers count within what this process was given, as by Slurm.
std::string VisibleName(int gpu) {
  const std::vector<std::string> names =
      absl::StrSplit(Variable(kVisibleGpusVariable), ',', absl::SkipEmpty());
  return gpu < std::ssize(names) ? names[gpu] : absl::StrCat(gpu);
}

// Empty if Python does not start. The job that needs it then says why.
std::string FindPythonPaths() {
  const absl::StatusOr<std::unique_ptr<Subprocess>> python = Subprocess::Start(
      {.argv = PythonCommand({"-c",
                              "import sys; print(sys.prefix, sys.base_prefix, *sys.path[1:], "
                              "'/etc/passwd', sep=':')"}),
       .pipe_stdout = true});
  return python.ok() ? (*python)->ReadLine(absl::Minutes(1)).value_or("") : "";
}

}  // namespace

absl::StatusOr<Offer> Offer::Make(const OfferFlags& flags) {
  Offer offer;
  ZEROD_ASSIGN_OR_RETURN(offer.roots, Roots::Of(flags.roots, flags.read_roots));
  offer.environment = offer.roots.ToEnvironment();
  unsetenv(kConfinedVariable);  // No rank of this worker's is, until it has seen to that.
  offer.environment[kPythonPathsVariable] =
      flags.allow_python ? (offer.roots.limited() ? FindPythonPaths() : "") + ":" : "";
  v1::WorkerInfo& info = offer.info;
  ListRoots(flags.roots, offer.roots.writable(), *info.mutable_roots());
  ListRoots(flags.read_roots, offer.roots.read_only(), *info.mutable_read_roots());

  info.set_rank_program(fs::absolute(flags.rank_program).native());
  Catalog catalog{.gpus = {.why_none = "with --no-query, give its number"}};
  if (flags.device == "cpu") offer.environment[kVisibleGpusVariable] = "";
  if (!flags.no_query) {
    absl::StatusOr<Catalog> answer = QueryProgram(info.rank_program(), {}, offer.environment);
    if (!answer.ok()) return absl::InvalidArgumentError(answer.status().message());
    catalog = *std::move(answer);
  }
  info.mutable_registered_models()->Assign(catalog.models.begin(), catalog.models.end());
  info.mutable_registered_data()->Assign(catalog.data.begin(), catalog.data.end());
  info.set_runs_scripts(flags.allow_python);
  info.set_only_registered(!catalog.models.empty());

  ZEROD_ASSIGN_OR_RETURN(const std::vector<int> gpus, ChooseGpus(flags, catalog.gpus));
  for (const int gpu : gpus) offer.devices.push_back(absl::StrCat("cuda:", gpu));
  if (gpus.empty()) offer.devices = {"cpu"};
  offer.environment[kVisibleGpusVariable] = gpus.empty() ? "" : VisibleName(gpus[0]);
  info.set_device(gpus.empty() ? "cpu" : "cuda");
  offer.environment[kDeviceVariable] = info.device();
  info.set_device_name(offer.devices[0]);
  if (int number = 0; absl::SimpleAtoi(offer.environment[kVisibleGpusVariable], &number)) {
    info.set_gpu_number(number);
  }

  const Host host = InspectHost();
  info.set_host(HostName());
  const bool described = !gpus.empty() && !flags.no_query;
  info.set_memory_bytes(described ? catalog.gpus.gpus[gpus[0]].memory_bytes : host.memory_bytes);
  info.set_threads(host.cores);
  info.set_version(kVersion);
  return offer;
}

std::string DefaultWorkerName() {
  return absl::StrFormat("%s-%d-%04x", HostName(), getpid(), std::random_device()() & 0xffff);
}

}  // namespace zerod
