#include "storage/objects/object_store.h"

#include <atomic>

#include "core/status_macros.h"

namespace zerod {
namespace {

std::atomic<ObjectStore& (*)()> get_store = nullptr;
std::atomic<double> patience_seconds = 30;

}  // namespace

absl::StatusOr<ObjectStore*> ObjectStore::Get() {
  if (const auto get = get_store.load()) return &get();
  return absl::FailedPreconditionError("only a job and the zerod command can use an s3:// path");
}

void ObjectStore::Use(ObjectStore& (*get)()) { get_store = get; }

absl::Duration ObjectStore::SetPatience(absl::Duration length) {
  return absl::Seconds(patience_seconds.exchange(absl::ToDoubleSeconds(length)));
}

absl::Duration ObjectStore::patience() { return absl::Seconds(patience_seconds.load()); }

absl::Status ObjectStore::Rename(const Path& /*from*/, const Path& to) {
  return absl::InvalidArgumentError(to.native() + " cannot be in an object store");
}

absl::StatusOr<std::vector<ObjectStore::Object>> ListObjects(const FileSystem::Path& dir) {
  ZEROD_ASSIGN_OR_RETURN(ObjectStore* const store, ObjectStore::Get());
  return store->ListObjects(dir);
}

absl::StatusOr<std::vector<ObjectStore::Object>> ListObjectsAt(const FileSystem::Path& url) {
  ZEROD_ASSIGN_OR_RETURN(ObjectStore* const store, ObjectStore::Get());
  const absl::StatusOr<ObjectStore::Object> file = store->FindObject(url);
  if (file.ok()) return std::vector{*file};
  return absl::IsNotFound(file.status()) ? store->ListObjects(url) : file.status();
}

absl::Status AbortUploads(const FileSystem::Path& dir) {
  ZEROD_ASSIGN_OR_RETURN(ObjectStore* const store, ObjectStore::Get());
  return store->AbortUploads(dir);
}

}  // namespace zerod
