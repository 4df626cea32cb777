#include "server/jobs/folders.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "rpc/job_status.h"
#include "server/jobs/needs.h"

namespace zerod {
namespace {

// The keys of the folders around `key`, and that one.
std::vector<std::string> Ancestry(std::string_view key) {
  std::vector<std::string> folders;
  for (size_t slash = key.find('/'); slash != std::string_view::npos;
       slash = key.find('/', slash + 1))
    folders.emplace_back(key.substr(0, slash + 1));
  return folders;
}

std::vector<std::string> InputsOf(const v1::Job& job) {
  std::vector<std::string> inputs = Needs::WithFlags(job).reads;
  for (const std::string& path : {job.spec().model_dir(), job.request().model()}) {
    if (IsAbsoluteOrUrl(path)) inputs.push_back(path);
  }
  for (const v1::Checkpoint& checkpoint : job.checkpoints().kept()) {
    if (!IsWithin(checkpoint.path(), OutDirOf(job))) inputs.push_back(checkpoint.path());
  }
  return inputs;
}

}  // namespace

void Folders::Update(const v1::Job& job) {
  for (const std::string& key : keys_[&job]) {
    const auto [first, last] = outputs_.equal_range(key);
    outputs_.erase(
        std::find_if(first, last, [&](const auto& one) { return one.second.job == &job; }));
  }
  keys_.erase(&job);
  if (HasEnded(job.status().state())) return;
  for (const std::string& path : {OutDirOf(job), job.spec().trace_file()}) {
    if (!path.empty())
      outputs_.emplace(keys_[&job].emplace_back(FolderKey(path)), Output{&job, path});
  }
}

// Those at or around `key` and, with `below`, the first few inside it. They do not overlap, and a
// job has at most two.
std::vector<const Folders::Output*> Folders::OutputsAt(const std::string& key, bool below) const {
  constexpr size_t kEnough = 3;
  std::vector<const Output*> found;
  for (const std::string& folder : Ancestry(key)) {
    for (auto [next, last] = outputs_.equal_range(folder); next != last; ++next)
      found.push_back(&next->second);
  }
  for (auto next = outputs_.upper_bound(key);
       below && found.size() < kEnough && next != outputs_.end() && next->first.starts_with(key);
       ++next) {
    found.push_back(&next->second);
  }
  return found;
}

absl::Status Folders::CheckNobodyWrites(const std::string& path, const std::string& own_id) const {
  for (const Output* other : OutputsAt(FolderKey(path), /*below=*/true)) {
    if (other->job->id() == own_id) continue;
    return absl::FailedPreconditionError(absl::StrCat("job ", other->job->id(),
                                                      " has not ended and writes to ", other->path,
                                                      ", so no other job can use ", path));
  }
  return absl::OkStatus();
}

absl::Status Folders::CheckOutputsAreFree(const v1::JobSpec& spec,
                                          const std::string& own_id) const {
  ZEROD_RETURN_IF_ERROR(CheckNobodyWrites(spec.out_dir(), own_id));
  return spec.trace_file().empty() ? absl::OkStatus()
                                   : CheckNobodyWrites(spec.trace_file(), own_id);
}

absl::Status Folders::CheckNobodyReads(const std::string& folder) const {
  for (const auto& [job, keys] : keys_) {
    for (const std::string& input : InputsOf(*job)) {
      if (!IsWithin(input, folder)) continue;
      return absl::FailedPreconditionError(absl::StrCat("job ", job->id(),
                                                        " has not ended and reads ", input, ", so ",
                                                        folder, " must stay as it is"));
    }
  }
  return absl::OkStatus();
}

absl::Status Folders::CheckIsLatest(const v1::Job& job) const {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<JobStore::FolderUse> uses,
                         store_.ListFolderUses(FolderKey(OutDirOf(job)), /*below=*/true));
  for (const JobStore::FolderUse& use : uses) {
    if (use.sequence <= job.sequence()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("the later job ", use.sequence, " has its files in ", OutDirOf(job)));
  }
  return absl::OkStatus();
}

absl::Status Folders::CheckMayUse(const std::string& path, bool writes,
                                  const Principal& caller) const {
  if (IsAdministrator(caller)) return absl::OkStatus();
  const std::string key = FolderKey(path);
  std::vector<JobStore::FolderUse> uses;
  for (const Output* output : OutputsAt(key, writes))
    uses.push_back({output->path, output->job->sequence(), output->job->status().owner()});
  for (const std::string& folder : Ancestry(key)) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<JobStore::FolderUse> stored,
                           store_.ListFolderUses(folder, writes && folder == key));
    uses.insert(uses.end(), stored.begin(), stored.end());
  }
  for (const JobStore::FolderUse& use : uses) {
    if (use.owner == caller.name) continue;
    return absl::PermissionDeniedError(absl::StrCat(caller.name, " cannot use ", path, ": job ",
                                                    use.sequence, " has its files there, and ",
                                                    Ownership(use.owner)));
  }
  return absl::OkStatus();
}

absl::Status Folders::CheckMayUse(const v1::Job& job, const Principal& caller) const {
  for (const std::string& path : Needs::WithFlags(job).writes)
    ZEROD_RETURN_IF_ERROR(CheckMayUse(path, /*writes=*/true, caller));
  for (const std::string& path : InputsOf(job))
    ZEROD_RETURN_IF_ERROR(CheckMayUse(path, /*writes=*/false, caller));
  return absl::OkStatus();
}

}  // namespace zerod
