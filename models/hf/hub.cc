#include "models/hf/hub.h"

#include <algorithm>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "models/hf/hub_client.h"
#include "models/hf/hub_settings.h"
#include "models/hf/model_folder.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// One model in huggingface_hub's cache:
//   blobs/ETAG              a file's content
//   snapshots/COMMIT/NAME   a link to a blob
//   .no_exist/COMMIT/NAME   an empty file: the commit has no such file
//   refs/main               the commit that was downloaded last
// Every entry appears by a rename, so processes can share the cache without locks.
class CachedRepo {
 public:
  CachedRepo(std::string_view id, const HubSettings& settings, const DownloadProgress& progress)
      : id_(id),
        root_(settings.cache / absl::StrCat("models--", absl::StrReplaceAll(id, {{"/", "--"}}))),
        client_(settings, progress) {}

  // The last snapshot, if it has all that is needed.
  std::optional<fs::path> Find(bool with_weights) const {
    const absl::StatusOr<std::string> commit = ReadFile(root_ / "refs" / "main");
    if (!commit.ok()) return std::nullopt;
    fs::path dir = root_ / "snapshots" / absl::StripAsciiWhitespace(*commit);
    if (!IsFile(dir / kConfigFile)) return std::nullopt;
    if (!with_weights) return dir;
    const absl::StatusOr<std::vector<std::string>> names = ListWeightFiles(dir);
    const auto is_there = [&](const std::string& name) { return IsFile(dir / name); };
    if (!names.ok() || !std::ranges::all_of(*names, is_there)) return std::nullopt;
    return dir;
  }

  // Downloads what is missing of the newest commit.
  absl::StatusOr<fs::path> Update(bool with_weights) {
    ZEROD_ASSIGN_OR_RETURN(const RemoteFile config, client_.Describe(id_, "main", kConfigFile));
    commit_ = config.commit;
    if (!IsFile(snapshot() / kConfigFile)) ZEROD_RETURN_IF_ERROR(Store(config));
    // Refuse a model that zerod cannot train before spending gigabytes on it.
    ZEROD_RETURN_IF_ERROR(ReadModelSpec(snapshot()).status());
    for (const std::string_view name : kCompanionFiles) ZEROD_RETURN_IF_ERROR(FetchIfThere(name));
    if (with_weights) ZEROD_RETURN_IF_ERROR(FetchWeights());
    // Writing only on a change lets a read-only cache work.
    if (ReadFile(root_ / "refs" / "main").value_or("") != commit_) {
      ZEROD_RETURN_IF_ERROR(WriteFileAtomically(root_ / "refs" / "main", commit_));
    }
    return snapshot();
  }

 private:
  fs::path snapshot() const { return root_ / "snapshots" / commit_; }

  absl::Status FetchWeights() {
    for (const std::string_view entry_point : {kWeightsFile, kWeightsIndexFile}) {
      ZEROD_RETURN_IF_ERROR(FetchIfThere(entry_point));
      if (!IsFile(snapshot() / entry_point)) continue;
      ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightFiles(snapshot()));
      for (const std::string& name : names) ZEROD_RETURN_IF_ERROR(FetchIfThere(name));
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrCat(
        id_,
        " has no safetensors weights, and zerod does not load pickles. Convert it: load it "
        "with transformers and call save_pretrained(). Or pass --from-scratch"));
  }

  absl::Status FetchIfThere(std::string_view name) {
    const fs::path absence = root_ / ".no_exist" / commit_ / name;
    if (IsFile(snapshot() / name) || IsFile(absence)) return absl::OkStatus();
    const absl::StatusOr<RemoteFile> remote = client_.Describe(id_, commit_, name);
    if (remote.ok()) return Store(*remote);
    if (!absl::IsNotFound(remote.status())) return remote.status();
    WriteFileAtomically(absence, "").IgnoreError();  // It only saves a request next time.
    return absl::OkStatus();
  }

  absl::Status Store(const RemoteFile& remote) {
    const fs::path blob = root_ / "blobs" / remote.etag;
    if (!IsFile(blob)) ZEROD_RETURN_IF_ERROR(client_.Download(remote, blob));
    ZEROD_ASSIGN_OR_RETURN(StagedPath link, StagedPath::For(snapshot() / remote.name));
    std::error_code error;
    fs::create_symlink(fs::path("../../blobs") / remote.etag, link.path(), error);
    if (error) fs::copy_file(blob, link.path(), error);  // Some file systems have no links.
    if (error) {
      return absl::ErrnoToStatus(error.value(), "cannot write in " + snapshot().string());
    }
    return link.Publish();
  }

  std::string id_;
  fs::path root_;
  HubClient client_;
  std::string commit_;
};

absl::Status WithAdvice(const absl::Status& status, std::string_view id, bool has_token) {
  const std::string_view cause = status.message();
  const std::string_view token_advice =
      has_token ? "check that your token (HF_TOKEN) is valid and may read it"
                : "set HF_TOKEN or run `hf auth login`";
  const bool from_hub = IsHttpError(status);
  if (from_hub && absl::IsPermissionDenied(status)) {
    return absl::InvalidArgumentError(absl::StrCat(
        id, " is gated (", cause, "). Accept its terms on its hub page, and ", token_advice));
  }
  if (from_hub && (absl::IsNotFound(status) || absl::IsUnauthenticated(status))) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", id, "' is neither a folder nor a model on the hub (", cause,
                     "). Check the spelling; for a private model, ", token_advice));
  }
  if (absl::IsUnavailable(status)) {
    return absl::UnavailableError(absl::StrCat(
        "'", id, "' is not a folder, is not in the cache, and cannot be downloaded: ", cause,
        ". Check the name and the network, or give --model a folder"));
  }
  return status;
}

}  // namespace

bool IsHubId(std::string_view id) {
  const std::vector<std::string_view> parts = absl::StrSplit(id, '/');
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const auto is_name = [&](std::string_view part) {
    return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
           std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
  };
  return parts.size() <= 2 && std::ranges::all_of(parts, is_name) && !absl::StrContains(id, "--");
}

absl::StatusOr<fs::path> LocateModel(std::string_view dir_or_hub_id, bool with_weights,
                                     const DownloadProgress& progress) {
  const fs::path local(dir_or_hub_id);
  if (IsDirectory(local)) return fs::canonical(local);
  if (IsFile(local)) {
    return absl::InvalidArgumentError(absl::StrCat(
        dir_or_hub_id, " is a file. Give --model the folder that holds ", kConfigFile));
  }
  if (!IsHubId(dir_or_hub_id)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no folder '", dir_or_hub_id,
        "'. Give --model a Hugging Face model folder, or a hub id such as distilbert/distilgpt2"));
  }

  ZEROD_ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  CachedRepo repo(dir_or_hub_id, settings, progress);
  const std::optional<fs::path> cached = repo.Find(with_weights);
  if (settings.offline) {
    if (cached.has_value()) return *cached;
    return absl::InvalidArgumentError(absl::StrCat(
        "'", dir_or_hub_id, "' is not a folder and is not complete in ", settings.cache.string(),
        ". To download it, unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"));
  }
  absl::StatusOr<fs::path> updated = repo.Update(with_weights);
  if (updated.ok()) return updated;
  // A firewall may answer with any status.
  if (cached.has_value() &&
      (absl::IsUnavailable(updated.status()) || IsHttpError(updated.status()))) {
    return *cached;
  }
  return WithAdvice(updated.status(), dir_or_hub_id, !settings.token.empty());
}

}  // namespace zerod
