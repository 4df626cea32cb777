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
#include "core/one_line.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "models/hf/hub_client.h"
#include "models/hf/hub_settings.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

bool IsCommit(std::string_view revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == revision.npos;
}

// It becomes a path in the cache. Git allows none of what this refuses.
bool IsRevision(std::string_view revision) {
  const std::vector<std::string_view> parts = absl::StrSplit(revision, '/');
  return std::ranges::none_of(revision, absl::ascii_iscntrl) &&
         std::ranges::none_of(parts, [](auto part) { return part.empty() || part[0] == '.'; });
}

// The small files that are asked for by name. The one template that shapes rows is among them, for
// mirrors that cannot list a folder.
std::vector<std::string> OptionalFiles() {
  std::vector<std::string> names(std::begin(kCompanionFiles), std::end(kCompanionFiles));
  names.emplace_back(kAdapterConfigFile);
  names.push_back(absl::StrCat(kChatTemplatesDir, "/tool_use.jinja"));
  return names;
}

// One revision of a model in huggingface_hub's cache:
//   blobs/ETAG              a file's content
//   snapshots/COMMIT/NAME   a link to a blob
//   .no_exist/COMMIT/NAME   an empty file: the commit has no such file
//   refs/REVISION           the commit of a branch or tag that was downloaded last
// Every entry appears by a rename, so processes can share the cache without locks.
class CachedRepo {
 public:
  CachedRepo(std::string_view id, const HubSettings& settings, const DownloadProgress& progress,
             const HubOptions& options)
      : id_(id),
        revision_(options.revision.value_or("main")),
        root_(settings.cache / absl::StrCat("models--", absl::StrReplaceAll(id, {{"/", "--"}}))),
        client_(settings, progress, options.wait),
        commit_(IsCommit(revision_) ? revision_ : ReadFile(ref()).value_or("")) {
    absl::StripAsciiWhitespace(&commit_);
  }

  // The last snapshot, if it has the config and the weights that are needed.
  std::optional<fs::path> Find(bool with_weights) const {
    if (commit_.empty()) return std::nullopt;
    fs::path dir = snapshot();
    if (IsFile(dir / kAdapterConfigFile) && !Knows(kAdapterWeightsFile)) return std::nullopt;
    if (!IsFile(dir / kConfigFile)) {
      return IsFile(dir / kAdapterConfigFile) && Knows(kConfigFile) ? std::optional(dir)
                                                                    : std::nullopt;
    }
    if (!with_weights) return dir;
    const absl::StatusOr<std::vector<std::string>> names = ListWeightFiles(dir);
    const auto is_there = [&](const std::string& name) { return IsFile(dir / name); };
    if (!names.ok() || !std::ranges::all_of(*names, is_there)) return std::nullopt;
    return dir;
  }

  // Whether the hub could add nothing to what Find() has found.
  bool IsFinal() const { return IsCommit(revision_) && KnowsSmallFiles(); }

  // Downloads what is missing of the revision's commit. With a `fallback` in the cache, it does not
  // wait for a hub that is down.
  absl::StatusOr<fs::path> Update(bool with_weights, bool fallback) {
    absl::StatusOr<RemoteFile> config =
        client_.Describe(id_, revision_, kConfigFile, /*retry=*/!fallback);
    if (absl::IsNotFound(config.status())) {
      const std::string code = client_.Header("X-Error-Code");
      if (auto adapter = client_.Describe(id_, revision_, kAdapterConfigFile, /*retry=*/false);
          adapter.ok()) {
        config = std::move(adapter);
      } else if (!(fallback && IsCommit(revision_))) {
        ZEROD_RETURN_IF_ERROR(ExplainMissingConfig(code));
      }
    }
    ZEROD_RETURN_IF_ERROR(config.status());
    commit_ = config->commit;
    if (!IsFile(snapshot() / config->name)) ZEROD_RETURN_IF_ERROR(Store(*config));
    ZEROD_RETURN_IF_ERROR(FetchIfThere(kConfigFile));  // An adapter's cache notes that it has none.
    if (!KnowsSmallFiles()) ZEROD_RETURN_IF_ERROR(FetchSmallFiles());
    if (IsFile(snapshot() / kAdapterConfigFile)) {
      ZEROD_RETURN_IF_ERROR(FetchIfThere(kAdapterWeightsFile));
    }
    if (with_weights) ZEROD_RETURN_IF_ERROR(FetchWeights());
    // Writing only on a change lets a read-only cache work.
    if (revision_ != commit_ && ReadFile(ref()).value_or("") != commit_) {
      ZEROD_RETURN_IF_ERROR(WriteFileAtomically(ref(), commit_));
    }
    return snapshot();
  }

 private:
  fs::path ref() const { return root_ / "refs" / revision_; }
  fs::path snapshot() const { return root_ / "snapshots" / commit_; }
  fs::path absence(std::string_view name) const { return root_ / ".no_exist" / commit_ / name; }

  bool Knows(std::string_view name) const {
    return IsFile(snapshot() / name) || IsFile(absence(name));
  }
  bool KnowsSmallFiles() const {
    return std::ranges::all_of(OptionalFiles(), [this](const auto& name) { return Knows(name); });
  }

  // OK if the 404 may as well mean that there is no such repository.
  absl::Status ExplainMissingConfig(std::string_view code) {
    if (code == "RevisionNotFound") {
      return absl::InvalidArgumentError(
          absl::StrCat(id_, " has no branch, tag or commit '", revision_, "'. Check --revision"));
    }
    ZEROD_RETURN_IF_ERROR(RefuseGgufRepository());
    if (code != "EntryNotFound") return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        id_, " is on the hub, but is not a model for transformers: it has no ", kConfigFile));
  }

  absl::Status RefuseGgufRepository() {
    return RefuseGguf(id_, client_.List(id_, revision_, "").value_or(std::vector<std::string>()));
  }

  // The listed templates come first, so that KnowsSmallFiles() vouches for them too.
  absl::Status FetchSmallFiles() {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> listed,
                           client_.List(id_, commit_, kChatTemplatesDir));
    for (const std::string& name : listed) {
      if (fs::path(name).parent_path() != kChatTemplatesDir || !name.ends_with(".jinja")) continue;
      ZEROD_RETURN_IF_ERROR(FetchIfThere(name));
    }
    for (const std::string& name : OptionalFiles()) ZEROD_RETURN_IF_ERROR(FetchIfThere(name));
    return absl::OkStatus();
  }

  absl::Status FetchWeights() {
    for (const std::string_view entry_point : {kWeightsFile, kWeightsIndexFile}) {
      ZEROD_RETURN_IF_ERROR(FetchIfThere(entry_point));
      if (!IsFile(snapshot() / entry_point)) continue;
      ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightFiles(snapshot()));
      for (const std::string& name : names) ZEROD_RETURN_IF_ERROR(FetchIfThere(name));
      return absl::OkStatus();
    }
    ZEROD_RETURN_IF_ERROR(RefuseGgufRepository());
    return absl::InvalidArgumentError(absl::StrCat(
        id_,
        " has no safetensors weights, and zerod does not load pickles. Convert it: load it "
        "with transformers and call save_pretrained(). Or pass --from-scratch"));
  }

  absl::Status FetchIfThere(std::string_view name) {
    if (Knows(name)) return absl::OkStatus();
    const absl::StatusOr<RemoteFile> remote = client_.Describe(id_, commit_, name);
    if (remote.ok()) return Store(*remote);
    const std::string code = client_.Header("X-Error-Code");
    if (!absl::IsNotFound(remote.status()) || (!code.empty() && code != "EntryNotFound")) {
      return remote.status();
    }
    // transformers believes this entry for good, so a mirror's or a proxy's bare 404 makes none.
    if (!code.empty() && client_.Header("X-Repo-Commit") == commit_) {
      WriteFileAtomically(absence(name), "").IgnoreError();  // It only saves a request next time.
    }
    return absl::OkStatus();
  }

  absl::Status Store(const RemoteFile& remote) {
    const fs::path blob = root_ / "blobs" / remote.etag;
    if (!IsFile(blob)) ZEROD_RETURN_IF_ERROR(client_.Download(remote, blob));
    ZEROD_ASSIGN_OR_RETURN(StagedPath link, StagedPath::For(snapshot() / remote.name));
    std::error_code error;
    fs::create_symlink(blob.lexically_relative(link.path().parent_path()), link.path(), error);
    if (error) fs::copy_file(blob, link.path(), error);  // Some file systems have no links.
    if (error) {
      return absl::ErrnoToStatus(error.value(), "cannot write in " + snapshot().string());
    }
    return link.Publish();
  }

  std::string id_;
  std::string revision_;
  fs::path root_;
  HubClient client_;
  std::string commit_;
};

absl::Status WithAdvice(const absl::Status& status, std::string_view id,
                        const HubSettings& settings) {
  const std::string_view cause = status.message();
  const std::string_view token_advice =
      settings.anonymous       ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that your token is sent"
      : settings.token.empty() ? "set HF_TOKEN or run `hf auth login`"
                               : "check that your token (HF_TOKEN) is valid and may read it";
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
                                     const DownloadProgress& progress, const HubOptions& options) {
  const fs::path local(dir_or_hub_id);
  if (IsDirectory(local)) {
    if (!options.revision) return fs::canonical(local);
    return absl::InvalidArgumentError(
        absl::StrCat("--revision is for a model on the hub, and ", dir_or_hub_id, " is a folder"));
  }
  if (IsFile(local)) {
    ZEROD_RETURN_IF_ERROR(RefuseGguf(dir_or_hub_id, {local.native()}));
    return absl::InvalidArgumentError(absl::StrCat(
        dir_or_hub_id, " is a file. Give --model the folder that holds ", kConfigFile));
  }
  if (!IsHubId(dir_or_hub_id)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no folder '", dir_or_hub_id,
        "'. Give --model a Hugging Face model folder, or a hub id such as distilbert/distilgpt2"));
  }
  if (options.revision && !IsRevision(*options.revision)) {
    return absl::InvalidArgumentError(absl::StrCat("--revision '", OneLine(*options.revision),
                                                   "' cannot name a branch, a tag or a commit"));
  }

  ZEROD_ASSIGN_OR_RETURN(HubSettings settings, HubSettings::FromEnvironment());
  if (!options.cache.empty()) settings.cache = options.cache;
  CachedRepo repo(dir_or_hub_id, settings, progress, options);
  const std::optional<fs::path> cached = repo.Find(with_weights);
  if (cached.has_value() && (settings.offline || repo.IsFinal())) return *cached;
  if (settings.offline) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", dir_or_hub_id, "' is not a folder and is not complete in ", settings.cache.string(),
        options.revision ? " at revision " + *options.revision : "",
        ". To download it, unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"));
  }
  absl::StatusOr<fs::path> updated = repo.Update(with_weights, cached.has_value());
  if (updated.ok()) return updated;
  // A firewall may answer with any status.
  if (cached.has_value() &&
      (absl::IsUnavailable(updated.status()) || IsHttpError(updated.status()))) {
    return *cached;
  }
  return WithAdvice(updated.status(), dir_or_hub_id, settings);
}

}  // namespace zerod
