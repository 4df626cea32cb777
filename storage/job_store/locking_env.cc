#include "storage/job_store/locking_env.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "storage/file_lock.h"

namespace zerod {
namespace {

// RocksDB keeps only the text of errno. It also gives ENOLCK, in other words, for a lock that this
// process holds.
bool SaysThereAreNoLocks(const rocksdb::Status& status) {
  if (status.ToString().find("While lock file") == std::string::npos) return false;
  return std::ranges::any_of(std::array{ENOSYS, ENOLCK, EOPNOTSUPP, EINVAL}, [&](int error) {
    return status.ToString().ends_with(std::strerror(error));
  });
}

class EnvWithOwnLocks : public rocksdb::EnvWrapper {
 public:
  EnvWithOwnLocks() : EnvWrapper(Default()) {}

  rocksdb::Status LockFile(const std::string& path, rocksdb::FileLock** lock) override {
    rocksdb::Status status = EnvWrapper::LockFile(path, lock);
    if (!SaysThereAreNoLocks(status)) return status;
    absl::StatusOr<std::unique_ptr<FileLock>> taken =
        FileLock::Take(path, FileLock::Mode::kExclusive);
    if (!taken.ok()) return rocksdb::Status::IOError(std::string(taken.status().message()));
    auto own = std::make_unique<OwnLock>();
    own->lock = *std::move(taken);
    *lock = own.release();
    return rocksdb::Status::OK();
  }

  rocksdb::Status UnlockFile(rocksdb::FileLock* lock) override {
    if (dynamic_cast<OwnLock*>(lock) == nullptr) return EnvWrapper::UnlockFile(lock);
    delete lock;
    return rocksdb::Status::OK();
  }

 private:
  struct OwnLock : rocksdb::FileLock {
    std::unique_ptr<zerod::FileLock> lock;
  };
};

}  // namespace

rocksdb::Env* LockingEnv() {
  static auto* const env = new EnvWithOwnLocks();  // Threads may outlive main().
  return env;
}

}  // namespace zerod
