// What the coordinator keeps in memory. Only it touches the fields, under its lock.

#ifndef ZEROD_SERVER_COORDINATOR_STATE_H_
#define ZEROD_SERVER_COORDINATOR_STATE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/jobs/job_machine.h"
#include "server/jobs/needs.h"
#include "server/relay.h"
#include "server/reply.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Calls that wait. Each entry tries to answer its call, and returns whether it did.
class Waiters {
 public:
  void Add(std::function<bool()> waiter) {
    if (!waiter()) waiters_.push_back(std::move(waiter));
  }
  void Wake() {
    std::erase_if(waiters_, [](const std::function<bool()>& waiter) { return waiter(); });
  }

 private:
  std::vector<std::function<bool()>> waiters_;
};

// The workers that have declined a job or a task, by name and incarnation, and why. One that is
// started again is asked again.
using Refusals = std::map<std::pair<std::string, uint64_t>, absl::Status>;

// How long a worker's refusal of a job holds.
struct RefusalTerm {
  absl::Duration length;
  absl::Duration left;
};

struct JobEntry {
  JobMachine machine;
  std::map<std::string, std::string> rendezvous;
  v1::StepRecord last_step;  // Spares the ranks and the watchers a read each. Empty if it has none.
  Waiters ranks;
  Waiters watchers;
  Refusals refusals;
  std::map<Refusals::key_type, RefusalTerm> refusal_terms;  // Of those that have run out, too.
  double last_loss_time = 0;  // Of a worker whose loss counted against the job.
  std::string waits_for;
  std::string preparer_says;
};

// A WatchJob stream's place.
struct Watch {
  std::string job_id;
  int64_t after_step = 0;
  int64_t after_event = 0;
  std::optional<std::string> sent_status;
  bool closed = false;
};

// A worker's registration.
struct WorkerSession {
  v1::WorkerId worker;
  v1::WorkerInfo info;
  std::string offer;
  double join_time = 0;
  absl::Duration silence;
  bool retiring = false;
  std::set<uint64_t> tasks;
  bool has_news = true;  // What it should run may differ from `sent`.
  std::optional<std::string> sent;
  Reply<v1::RegisterWorkerResponse> waiting;
  absl::Status end;  // OK while the worker is in the pool.
};

// Work that a worker does for the coordinator, or a rank for a ParameterOrder.
struct TaskEntry {
  v1::Task order;           // With no work for a ParameterOrder, which has no `worker` either.
  JobEntry* job = nullptr;  // Of a PrepareTask or a ParameterOrder.
  Needs needs;
  Refusals refusals;
  v1::WorkerId worker;
  absl::Duration absent;  // For how long that worker has not been connected.
  std::shared_ptr<Relay> relay;
  bool reads_log = false;
  // For a unary call that waits for it.
  std::function<void(const absl::StatusOr<v1::FinishTaskRequest>&)> on_end;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_COORDINATOR_STATE_H_
