#include "server/jobs/needs.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/job_spec.h"
#include "core/url.h"
#include "rpc/convert.h"

namespace zerod {
namespace {

using Strings = google::protobuf::RepeatedPtrField<std::string>;

bool Covers(const Strings& roots, const std::string& path) {
  return std::ranges::any_of(roots, [&](const std::string& root) { return IsWithin(path, root); });
}

bool Offers(const Strings& names, const std::string& name) {
  return name.empty() || std::ranges::find(names, name) != names.end();
}

std::string RegisteredName(std::string_view text) {
  return absl::ConsumePrefix(&text, kRegisteredPrefix) ? std::string(text) : "";
}

}  // namespace

Needs Needs::Of(const v1::Job& job) {
  const v1::JobRequest& request = job.request();
  const v1::JobSpec& spec = job.spec();
  Needs needs;
  if (job.has_spec()) {
    needs = {.reads = {spec.token_cache(), spec.eval_cache()},
             .writes = {spec.out_dir(), spec.trace_file()},
             .device = spec.device(),
             .registered_model = spec.registered_model(),
             .registered_data = spec.registered_data()};
    // A model from the hub lies in the workers' cache, which need not be below a root.
    if (!job.has_request() || IsAbsoluteOrUrl(request.model())) {
      needs.reads.push_back(spec.model_dir());
    }
  } else {
    needs = {.reads = {request.model(), request.data(), request.from_checkpoint()},
             .writes = {request.out_dir()},
             .device = request.device(),
             .registered_model = RegisteredName(request.model()),
             .registered_data = RegisteredName(request.data())};
  }
  const v1::Script& script = job.has_spec() ? spec.script() : request.script();
  needs.reads.push_back(script.directory());
  needs.scripts = !script.args().empty() || UsesTransformers(spec);
  needs.built_in_models = !needs.scripts && needs.registered_model.empty();
  const auto is_no_path = [](const std::string& text) { return !IsAbsoluteOrUrl(text); };
  std::erase_if(needs.reads, is_no_path);
  std::erase_if(needs.writes, is_no_path);
  return needs;
}

Needs Needs::WithFlags(const v1::Job& job) {
  Needs needs = Of(job);
  std::string_view before;
  for (const std::string_view word : job.request().flags()) {
    const size_t equals = word.starts_with("--") ? word.find('=') : std::string_view::npos;
    const std::string_view flag =
        equals == std::string_view::npos ? before : word.substr(0, equals);
    const std::string_view value = word.substr(equals + 1);
    before = word;
    if (!IsAbsoluteOrUrl(value)) continue;
    if (flag == "--trace") needs.writes.emplace_back(value);
    if (flag == "--data" || flag == "--eval-data" || flag == "--adapter" ||
        flag == "--chat-template")
      needs.reads.emplace_back(value);
  }
  return needs;
}

std::string Needs::Lack(const v1::WorkerInfo& worker) const {
  if (!device.empty() && worker.device() != device) return absl::StrCat("has no ", device);
  if (scripts && !worker.runs_scripts()) return "was not started with --allow-python";
  if (built_in_models && worker.only_registered()) return "lacks the built-in models";
  if (!Offers(worker.registered_models(), registered_model)) {
    return absl::StrCat("has no registered model '", registered_model, "'");
  }
  if (!Offers(worker.registered_data(), registered_data)) {
    return absl::StrCat("has no registered data '", registered_data, "'");
  }
  if (worker.roots().empty()) return "";
  for (const std::string& path : writes) {
    if (!Covers(worker.roots(), path)) return absl::StrCat("has no --root that holds ", path);
  }
  for (const std::string& path : reads) {
    if (Covers(worker.roots(), path) || Covers(worker.read_roots(), path)) continue;
    return absl::StrCat("has no --root that holds ", path);
  }
  return "";
}

std::string OfferOf(v1::WorkerInfo worker) {
  worker.clear_host();
  worker.clear_device_name();
  worker.clear_gpu_number();
  worker.clear_memory_bytes();
  return worker.SerializeAsString();
}

std::string FolderKey(std::string_view path) {
  return (std::filesystem::path(path) / "").lexically_normal().native();
}

bool IsWithin(std::string_view path, std::string_view folder) {
  return FolderKey(path).starts_with(FolderKey(folder));
}

v1::JobFolder FolderOf(const v1::Job& job) {
  v1::JobFolder folder;
  folder.set_dir(job.spec().out_dir());
  folder.set_run_id(FromProto(job.spec()).value_or(JobSpec()).run_id.value_or(""));
  return folder;
}

}  // namespace zerod
