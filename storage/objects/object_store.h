// An object store, as a FileSystem for paths that are URLs. FileSystem::Real() sends those here.

#ifndef ZEROD_STORAGE_OBJECTS_OBJECT_STORE_H_
#define ZEROD_STORAGE_OBJECTS_OBJECT_STORE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/file_system.h"

namespace zerod {

// A folder is a prefix that some object has. A new file is written in order, and appears whole at
// its Sync(), in place of any other of that name. Nothing is renamed.
//
// A call that is throttled or gets no answer is repeated. Unavailable means that this went on for
// too long, PermissionDenied that the credentials are wrong, and FailedPrecondition that there is
// no such bucket.
class ObjectStore : public FileSystem {
 public:
  struct Object {
    Path path;
    int64_t bytes = 0;
    std::string etag;
  };

  // For as long as it exists, calls of all threads are repeated for `length`.
  class Patience {
   public:
    explicit Patience(absl::Duration length) : before_(SetPatience(length)) {}
    Patience(const Patience&) = delete;
    Patience& operator=(const Patience&) = delete;
    ~Patience() { SetPatience(before_); }

   private:
    absl::Duration before_;
  };

  // A program that links no store gets an error. UseS3() gives it one.
  static absl::StatusOr<ObjectStore*> Get();
  static void Use(ObjectStore& (*get)());
  // Returns the one before, which at first is 30 s.
  static absl::Duration SetPatience(absl::Duration length);

  // NotFound if there is none of that very name.
  virtual absl::StatusOr<Object> FindObject(const Path& path) = 0;
  // All that are below `dir`, however many.
  virtual absl::StatusOr<std::vector<Object>> ListObjects(const Path& dir) = 0;
  // Frees the parts of files below `dir` that never got to their Sync(). Their writers then fail.
  virtual absl::Status AbortUploads(const Path& dir) = 0;

  absl::Status CreateDirectory(const Path& /*dir*/) final { return absl::OkStatus(); }
  absl::Status SyncDirectory(const Path& /*dir*/) final { return absl::OkStatus(); }
  absl::Status Rename(const Path& from, const Path& to) final;
  absl::Status Exchange(const Path& a, const Path& b) final { return Rename(a, b); }

 protected:
  static absl::Duration patience();
};

// These are of the store that is in use.
absl::StatusOr<std::vector<ObjectStore::Object>> ListObjects(const FileSystem::Path& dir);
// The object of that name, or else those below it.
absl::StatusOr<std::vector<ObjectStore::Object>> ListObjectsAt(const FileSystem::Path& url);
absl::Status AbortUploads(const FileSystem::Path& dir);

}  // namespace zerod

#endif  // ZEROD_STORAGE_OBJECTS_OBJECT_STORE_H_
