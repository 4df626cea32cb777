// zerod submit.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/commands/script_flags.h"
#include "core/config/relaxed_json.h"
#include "core/job_spec.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/flags/flag_types.h"
#include "job/prepare/job_file.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/train_flags.h"
#include "nlohmann/json.hpp"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

struct SubmitOptions : RemoteOptions {
  TrainOptions train;
  std::vector<const CLI::Option*> forwarded;  // The flags that JobRequest has no field for.
  ScriptFlags script;
  std::string name;
  std::string request_id;
  std::string from_checkpoint;
  std::optional<int> min_workers;
  std::optional<int> priority;
};

// With a registered model, data goes by name too.
std::string PathOrName(const std::string& text, bool by_name) {
  if (text.empty() || text.starts_with(kRegisteredPrefix)) return text;
  return by_name ? kRegisteredPrefix + text : ClusterPath(text);
}

// A bare name that a worker's rank program has registered means that model, and not the hub's.
absl::StatusOr<std::string> FindModel(const std::string& text, Client& client) {
  if (text.starts_with('.') || IsUrl(text) || IsDirectory(text)) return ClusterPath(text);
  if (text.find_first_of("/:") != std::string::npos) return text;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Worker> workers, client.ListWorkers());
  const bool registered = std::ranges::any_of(workers, [&text](const v1::Worker& worker) {
    return std::ranges::count(worker.info().registered_models(), text) > 0;
  });
  return registered ? kRegisteredPrefix + text : text;
}

// Each as one word. A flag whose value is a path says so by the name of its type.
std::vector<std::string> GivenFlags(const std::vector<const CLI::Option*>& flags, bool by_name) {
  std::vector<std::string> words;
  for (const CLI::Option* flag : flags) {
    const std::string type = flag->get_type_name();
    for (const std::string& value : flag->results()) {
      const bool is_path = type == "DIR|HUB_ID" ? value.starts_with('.') ||
                                                      IsAbsoluteOrUrl(value) || IsDirectory(value)
                                                : IsPathType(type);
      words.push_back(absl::StrCat(
          flag->get_name(), "=",
          is_path ? PathOrName(value, by_name && flag->get_name() == "--eval-data") : value));
    }
  }
  return words;
}

// `text` is a folder, or ID or ID:TAG of a job of this coordinator.
absl::StatusOr<std::string> FindCheckpoint(const std::string& text, Client& client) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const auto& [id, tag] = parts;
  if (id.empty() || !std::ranges::all_of(id, absl::ascii_isdigit)) return ClusterPath(text);
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> kept, client.ListCheckpoints(id));
  std::string newest;
  for (const v1::Checkpoint& checkpoint : kept) {
    if (tag.empty() || HasTag(checkpoint.path(), tag)) newest = checkpoint.path();
  }
  if (!newest.empty()) return newest;
  return absl::NotFoundError(absl::StrCat("--from-checkpoint: job ", id, " has no checkpoint",
                                          tag.empty() ? "" : " '" + tag + "'"));
}

absl::Status DescribeScript(const SubmitOptions& options, v1::JobRequest& request) {
  const TrainOptions& train = options.train;
  std::vector<std::string> others = GivenFlags(options.forwarded, /*by_name=*/false);
  if (!train.model.empty()) others.emplace_back("--model");
  if (!train.data.empty()) others.emplace_back("--data");
  if (train.config) others.emplace_back("--config");
  if (!options.from_checkpoint.empty()) others.emplace_back("--from-checkpoint");
  if (!others.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", options.script.words[0], "' is taken for a script, which has no use for ",
                     others[0], ". A script's own flags come after its name."));
  }
  *request.mutable_script() = ToProto(options.script.Spec());
  return absl::OkStatus();
}

absl::Status DescribeTraining(const SubmitOptions& options, Client& client,
                              v1::JobRequest& request) {
  const TrainOptions& train = options.train;
  ZEROD_ASSIGN_OR_RETURN(const std::string model, FindModel(train.model, client));
  const bool by_name = model.starts_with(kRegisteredPrefix);
  if (train.data.empty() && !by_name) {
    return absl::InvalidArgumentError("--data is required. See `zerod submit --help`.");
  }
  request.set_model(model);
  request.set_data(PathOrName(train.data, by_name));
  if (train.config) {
    ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadConfig(*train.config));
    request.set_config_json(StrictJson(text));  // Which is UTF-8, whatever the file is.
    if (request.config_json().empty()) {
      return absl::InvalidArgumentError(absl::StrCat("--config ", *train.config, " is empty"));
    }
  }
  for (const std::string& data : train.more_data)
    request.add_flags("--data=" + PathOrName(data, by_name));
  for (const std::string& word : GivenFlags(options.forwarded, by_name)) request.add_flags(word);
  ZEROD_ASSIGN_OR_RETURN(*request.mutable_from_checkpoint(),
                         FindCheckpoint(options.from_checkpoint, client));
  return absl::OkStatus();
}

absl::Status Submit(const SubmitOptions& options, const Session& session) {
  const TrainOptions& train = options.train;
  const bool script = !options.script.words.empty();
  if (!script && train.model.empty()) {
    return absl::InvalidArgumentError(
        "--model is required, or a script. See `zerod submit --help`.");
  }
  if (options.min_workers && train.workers && *options.min_workers > *train.workers) {
    return absl::InvalidArgumentError(absl::StrCat("--min-workers ", *options.min_workers,
                                                   " is more than --workers ", *train.workers));
  }
  v1::SubmitJobRequest submission;
  submission.set_request_id(options.request_id);
  submission.set_name(options.name);
  submission.set_priority(options.priority.value_or(0));
  v1::JobRequest& request = *submission.mutable_request();
  ZEROD_RETURN_IF_ERROR(script ? DescribeScript(options, request)
                               : DescribeTraining(options, session.client, request));
  request.set_out_dir(ClusterPath(train.out));
  request.set_min_workers(options.min_workers.value_or(0));
  request.set_max_workers(train.workers.value_or(0));
  if (train.device != "auto") request.set_device(train.device);

  ZEROD_ASSIGN_OR_RETURN(const v1::Job job, session.client.Submit(std::move(submission)));
  if (const std::string& obstacle = job.status().obstacle(); !obstacle.empty()) {
    session.console.Note(absl::StrCat("warning: job ", job.id(), " is queued, but ", obstacle,
                                      ". Start a worker that can, or cancel the job."));
  }
  if (options.json) {
    session.Print({{"id", job.id()}});
  } else {
    session.console.Line(job.id());
  }
  return absl::OkStatus();
}

}  // namespace

void AddSubmitCommand(Commands& commands) {
  auto [app, options] =
      AddRemote(commands, "submit", "Queue a job, and print its id", {.json = true}, Submit);
  AddJobFileFlag(app);
  const size_t others = app.get_options().size();
  AddJobFlags(app, options.train);
  const std::set<std::string> fields = {"--model",  "--data",    "--out",
                                        "--config", "--workers", "--device"};
  const std::vector<CLI::Option*> flags = app.get_options();
  for (size_t i = others; i < flags.size(); ++i) {
    if (!fields.contains(flags[i]->get_name())) options.forwarded.push_back(flags[i]);
  }
  app.get_option("--model")->required(false);
  app.get_option("--data")->required(false);
  options.script.AddTo(app);
  app.get_option("--workers")
      ->description("Most workers that the job may run on (default: --min-workers, or 1)");
  AddWhole(app, "--max-workers", options.train.workers, 1, "Another name for --workers")
      ->excludes("--workers");
  AddWhole(app, "--min-workers", options.min_workers, 1,
           "Fewest workers that the job may run on (default: --workers)");
  app.option_defaults()->group("The job on the cluster");
  AddText(app, "--name", options.name, "TEXT",
          "Name to show in lists, and to use in place of the id");
  AddWhole(app, "--priority", options.priority, -kHighestPriority,
           "A job makes those of a lower priority shrink or wait (default: 0)", kHighestPriority);
  AddText(app, "--from-checkpoint", options.from_checkpoint, "DIR|ID[:TAG]",
          "Continue from a checkpoint: a folder, or a job's newest or tagged one");
  AddText(app, "--request-id", options.request_id, "TEXT",
          "Key that makes retries safe: submitting again with it starts no second job");
  app.footer(
      "Paths are as the workers see them, but --job and --config are read here.\n\n"
      "Example:\n  zerod submit --model /shared/base --data /shared/chats.jsonl \\\n    --out "
      "/shared/run --workers 8");
}

}  // namespace zerod
