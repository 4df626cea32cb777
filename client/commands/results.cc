// zerod checkpoints and fetch.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/terminal/job_view.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"
#include "rpc/convert.h"
#include "rpc/job_status.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

struct CheckpointOptions : RemoteOptions {
  std::string action = "list";
  std::string tag;
  std::string out;
  std::optional<Precision> precision;
};

struct FetchOptions : RemoteOptions {
  std::vector<std::string> paths;
  std::string out;
  bool force = false;
};

absl::Status ListCheckpoints(const CheckpointOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> kept,
                         session.client.ListCheckpoints(options.job_id));
  Json list = Json::array();
  Page table = {Heading({"TAG", "STEP", "SAVED", "PATH"})};
  for (const v1::Checkpoint& checkpoint : kept) {
    const std::string tag = fs::path(checkpoint.path()).filename();
    const int64_t step = checkpoint.step_state().step();
    list.push_back(
        {{"tag", tag}, {"step", step}, {"time", checkpoint.time()}, {"path", checkpoint.path()}});
    table.push_back(
        {{tag, Style::kBold}, {absl::StrCat(step)}, {Age(checkpoint.time())}, {checkpoint.path()}});
  }
  if (options.json) {
    session.Print(list);
  } else if (kept.empty()) {
    session.console.Line(absl::StrCat("Job ", options.job_id, " has no checkpoint."));
  } else {
    session.console.Lines(Tabulate(table, "lrrl"));
  }
  return absl::OkStatus();
}

absl::Status ExportCheckpoint(const CheckpointOptions& options, const Session& session) {
  v1::ExportCheckpointRequest request;
  request.set_job_id(options.job_id);
  request.set_tag(options.tag);
  request.set_out_dir(ClusterPath(options.out));
  if (options.precision) request.set_precision(ToProto(*options.precision));
  session.console.Doing("Exporting");
  ZEROD_ASSIGN_OR_RETURN(const auto done, session.client.ExportCheckpoint(request));
  if (options.json) {
    session.Print({{"tag", done.tag()}, {"path", done.out_dir()}});
    return absl::OkStatus();
  }
  session.console.Line(absl::StrCat("Exported ", done.tag(), " to ", done.out_dir()));
  if (options.out.empty()) {
    session.console.Line(absl::StrCat("To bring it here: zerod fetch ", options.job_id, " exports/",
                                      done.tag(), " --out DIR"));
  }
  return absl::OkStatus();
}

absl::Status Checkpoints(const CheckpointOptions& options, const Session& session) {
  if (options.action == "export") return ExportCheckpoint(options, session);
  if (!options.out.empty() || options.precision) {
    return absl::InvalidArgumentError("--out and --export-dtype are for `checkpoints ID export`");
  }
  if (options.tag.empty() != (options.action == "list")) {
    return absl::InvalidArgumentError("`delete` needs a checkpoint's tag, and `list` takes none");
  }
  if (options.action == "list") return ListCheckpoints(options, session);
  ZEROD_RETURN_IF_ERROR(session.client.DeleteCheckpoint(options.job_id, options.tag));
  if (options.json) {
    session.Print({{"tag", options.tag}});
  } else {
    session.console.Line(absl::StrCat("Deleted ", options.tag, " of job ", options.job_id, "."));
  }
  return absl::OkStatus();
}

// A file or a folder of the job's --out.
struct Item {
  fs::path path;
  std::vector<v1::FileInfo> files;
};

// The names come from another machine, and must not lead out of the folder that they are copied to.
bool IsBelow(const fs::path& file, const fs::path& top) {
  return file.is_relative() && std::ranges::count(file, fs::path("..")) == 0 &&
         std::ranges::mismatch(top, file).in1 == top.end();
}

absl::StatusOr<std::vector<Item>> FindItems(const FetchOptions& options, Client& client) {
  const std::vector<std::string> results = {"model", "adapter", "summary.json", "metrics.jsonl",
                                            "job.json"};
  ZEROD_ASSIGN_OR_RETURN(const v1::Job job, client.Get(options.job_id));
  std::vector<Item> items;
  for (const std::string& name : options.paths.empty() ? results : options.paths) {
    fs::path path = fs::path(name).lexically_normal();
    if (!path.has_filename()) path = path.parent_path();
    if (path.empty() || path == "." || !IsBelow(path, "")) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", name, "' is not a path inside a job's --out, such as logs"));
    }
    absl::StatusOr<std::vector<v1::FileInfo>> files =
        client.ListFiles(options.job_id, path.native());
    if (options.paths.empty() && absl::IsNotFound(files.status())) continue;
    ZEROD_RETURN_IF_ERROR(files.status());
    for (const v1::FileInfo& file : *files) {
      if (IsBelow(file.path(), path)) continue;
      return absl::DataLossError(absl::StrCat("the worker lists '", file.path(), "' in ", name));
    }
    if (files->empty()) {
      if (options.paths.empty()) continue;
      return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no file in ", name));
    }
    const fs::path target = options.out / path;
    if (!options.force && FileSystem::Real().Examine(target).ok()) {
      return absl::AlreadyExistsError(
          absl::StrCat(target.native(), " exists. Use another --out, or --force to replace it."));
    }
    items.push_back({std::move(path), *std::move(files)});
  }
  if (!items.empty()) return items;
  return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no such files. Its state is ",
                                          StateWord(job.status().state()), "."));
}

// Returns its size.
absl::StatusOr<int64_t> CopyFile(const std::string& job_id, const v1::FileInfo& from,
                                 const fs::path& to, const Session& session) {
  ZEROD_RETURN_IF_ERROR(CreateDirectories(to.parent_path()));
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(to));
  ZEROD_RETURN_IF_ERROR(session.client.ReadFile(job_id, from.path(), [&](std::string_view bytes) {
    session.console.Status(absl::StrCat(Bar(file.size(), from.bytes(), 24), " ", from.path(), ": ",
                                        ShortBytes(file.size()), " of ", ShortBytes(from.bytes())));
    return file.Append(bytes);
  }));
  if (file.size() < from.bytes()) {  // A log or the metrics may have grown.
    return absl::AbortedError(absl::StrCat(from.path(), " changed while it was read. Try again."));
  }
  ZEROD_RETURN_IF_ERROR(file.Sync());
  return file.size();
}

absl::Status Fetch(const FetchOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Item> items, FindItems(options, session.client));
  for (const Item& item : items) {
    const fs::path target = options.out / item.path;
    ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(target));
    int64_t total = 0;
    for (const v1::FileInfo& file : item.files) {
      const fs::path inner = fs::path(file.path()).lexically_relative(item.path);
      const fs::path to = inner == "." ? staged.path() : staged.path() / inner;
      ZEROD_ASSIGN_OR_RETURN(const int64_t bytes, CopyFile(options.job_id, file, to, session));
      total += bytes;
    }
    ZEROD_RETURN_IF_ERROR(staged.Publish());
    session.console.Line(absl::StrCat("Fetched ", target.native(), " (", ShortBytes(total), ")"));
  }
  return absl::OkStatus();
}

}  // namespace

void AddResultCommands(Commands& commands) {
  auto [app, options] =
      AddRemote(commands, "checkpoints", "List, delete or export a job's checkpoints",
                {.job_id = true, .json = true}, Checkpoints);
  AddText(app, "ACTION", options.action, "", "list (the default), delete or export")
      ->check(CLI::IsMember({"list", "delete", "export"}).description(""));
  AddText(app, "TAG", options.tag, "",
          "Checkpoint to delete or export, such as step-100 (default for export: the newest)");
  AddText(app, "--out", options.out, "DIR",
          "Folder to export to, as the workers see it (default: exports/TAG in the job's --out)");
  AddPrecision(app, "--export-dtype", options.precision,
               "Precision of the exported weights (default: the job's)");

  const auto fetch =
      AddRemote(commands, "fetch", "Copy a job's results to this machine", {.job_id = true}, Fetch);
  fetch.app
      .add_option("PATH", fetch.options.paths,
                  "Files or folders to copy from the job's --out (default: model, adapter, "
                  "summary.json, metrics.jsonl, job.json)")
      ->type_name("");
  AddText(fetch.app, "--out", fetch.options.out, "DIR", "Folder on this machine to copy them to")
      ->required();
  fetch.app.add_flag("--force", fetch.options.force,
                     "Overwrite files and folders that already exist");
}

}  // namespace zerod
