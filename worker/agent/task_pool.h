// The tasks that a worker has under way, beside its rank.

#ifndef ZEROD_WORKER_AGENT_TASK_POOL_H_
#define ZEROD_WORKER_AGENT_TASK_POOL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "rpc/rpc.h"
#include "worker/link/worker_log.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Runs each of a worker's tasks in a process of its own (worker/tasks/run_task.h), so that one that
// crashes or hangs on a file harms nothing, and any can be ended.
class TaskPool {
 public:
  struct Options {
    Connection connection;
    std::shared_ptr<const WorkerLog> log;
    std::string rank_program;
    std::map<std::string, std::string> environment;  // The coordinator and the roots.
  };

  explicit TaskPool(Options options) : options_(std::move(options)) {}
  ~TaskPool() { Follow({}); }

  // Starts the new ones and ends those that are missing. It never waits.
  void Follow(const google::protobuf::RepeatedPtrField<v1::Task>& tasks);

 private:
  class Attendant;

  const Options options_;
  std::map<uint64_t, std::shared_ptr<Attendant>> listed_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_TASK_POOL_H_
