#include "models/hf/transformers.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/gpu.h"
#include "host/python.h"
#include "host/sandbox/roots.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"

namespace zerod {

using Json = nlohmann::json;

absl::Status Transformers::Start() {
  SubprocessOptions options{.environment = {{kVisibleGpusVariable, ""}, {"TMPDIR", scratch_}},
                            .pipe_stdout = true,
                            .ignored_signals = {SIGHUP, SIGINT, SIGTERM}};
  if (!MayRunPython()) return absl::InvalidArgumentError(kPythonIsNotAllowed);
  if (Roots::FromEnvironment().limited())
    options.environment["HF_MODULES_CACHE"] = scratch_ / "modules";
  ZEROD_RETURN_IF_ERROR(CreateDirectories(scratch_));
  int ends[2];  // Unlike a pipe, a socket can be written without a risk of SIGPIPE.
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  }
  requests_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  options.argv = PythonCommand({"-m", "zerod.hf", absl::StrCat(theirs.get())});
  options.descriptors = {theirs.get()};
  // Or else a folder of the user's, such as datasets/, would be imported in a package's place.
  options.environment["PYTHONSAFEPATH"] = "1";
  ZEROD_ASSIGN_OR_RETURN(process_, Subprocess::Start(std::move(options)));
  return absl::OkStatus();
}

absl::StatusOr<Json> Transformers::Call(std::string_view function, const Json& arguments) {
  const std::string request = Json::array({function, trust_remote_code_, arguments})
                                  .dump(-1, ' ', false, Json::error_handler_t::replace) +
                              "\n";
  const absl::MutexLock lock(mutex_);
  if (!process_) ZEROD_RETURN_IF_ERROR(Start());
  for (std::string_view rest = request; !rest.empty();) {
    const ssize_t sent =
        TEMP_FAILURE_RETRY(send(requests_.get(), rest.data(), rest.size(), MSG_NOSIGNAL));
    if (sent < 0) break;  // It has ended.
    rest.remove_prefix(sent);
  }
  const absl::StatusOr<std::string> line = process_->ReadLine(absl::InfiniteDuration());
  Json reply = Json::parse(line.value_or(""), nullptr, /*allow_exceptions=*/false);
  if (reply.contains("result")) return std::move(reply["result"]);
  if (reply.contains("error")) return absl::InvalidArgumentError(reply["error"].get<std::string>());
  const ExitStatus exit = process_->Wait(absl::Seconds(10)).value_or(ExitStatus());
  if (exit.signal != 0) return absl::InternalError("Python " + exit.Describe());
  return absl::InvalidArgumentError(
      absl::StrCat("Python ", exit.Describe(), ". ", kPythonVariable,
                   " must name one that has zerod, transformers and peft"));
}

absl::StatusOr<ModelSpec> Transformers::Describe(const std::filesystem::path& dir) {
  ZEROD_ASSIGN_OR_RETURN(const Json found, Call("describe", {{"folder", dir}}));
  auto outline = std::make_shared<ModelOutline>(
      ModelOutline{.lora_targets = found.at("lora_targets"),
                   .embedding = found.at("embedding"),
                   .head = found.at("head"),
                   .kept_elements = found.at("kept_elements"),
                   .keeps_examples_apart = found.at("keeps_examples_apart")});
  for (const Json& one : found.at("parameters")) {
    outline->parameters.push_back({.name = one.at(0), .shape = one.at(1), .unit = one.at(2)});
  }
  for (const Json& one : found.at("linears")) {
    outline->linears.push_back({one.at(0), one.at(1), one.at(2), one.at(3)});
  }
  ModelSpec spec{.architecture = found.at("architecture"),
                 .vocab = found.at("vocab"),
                 .max_positions = found.at("max_positions"),
                 .hidden = found.at("hidden"),
                 .layers = found.at("units"),
                 .tied_head = found.at("tied_head"),
                 .outline = std::move(outline)};
  if (const Json& eos = found.at("eos_token"); !eos.is_null()) spec.eos_token = eos.get<int64_t>();
  return spec;
}

Json RecipeOf(const BuiltInSpec& job, const std::filesystem::path& files_dir, Precision precision,
              bool resumes) {
  const std::filesystem::path adapter =
      std::filesystem::path(job.files_dir()) / kAdapterDir / kAdapterWeightsFile;
  return {{"files", files_dir},
          {"weights", job.from_scratch || (resumes && !job.omits_base) ? "" : job.model_dir},
          {"trust_remote_code", job.trust_remote_code},
          // Loading must round nothing.
          {"precision",
           PrecisionName(job.weights_precision == precision ? precision : Precision::kFp32)},
          {"vocab", job.vocab},
          {"peft_config", job.peft_config},
          {"adapter", job.adapter_digest.empty() ? "" : adapter.native()}};
}

}  // namespace zerod
