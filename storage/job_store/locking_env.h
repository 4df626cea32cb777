#ifndef ZEROD_STORAGE_JOB_STORE_LOCKING_ENV_H_
#define ZEROD_STORAGE_JOB_STORE_LOCKING_ENV_H_

#include "rocksdb/env.h"

namespace zerod {

// RocksDB's default, except that it takes a FileLock where the file system has no locks.
rocksdb::Env* LockingEnv();

}  // namespace zerod

#endif  // ZEROD_STORAGE_JOB_STORE_LOCKING_ENV_H_
