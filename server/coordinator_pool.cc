// The coordinator's workers: who is there, who runs what, and whose lease has run out.

#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "server/coordinator.h"

namespace zerod {

absl::StatusOr<std::shared_ptr<Coordinator::Session>> Coordinator::Open(
    const v1::RegisterWorkerRequest& request) {
  const std::string& name = request.worker().name();
  if (name.empty()) return absl::InvalidArgumentError("the worker has no name");
  const absl::MutexLock lock(mutex_);
  if (const absl::StatusOr<Session*> same = FindSession(request.worker()); same.ok()) {
    EndSession(**same, absl::CancelledError(name + " has connected again"));
  }
  if (sessions_.contains(name)) {
    return absl::AlreadyExistsError(
        absl::StrCat("a worker named '", name, "' is connected already: choose another name"));
  }
  if (const auto found = seats_.find(name); found != seats_.end()) {
    const auto [entry, rank] = found->second;
    if (entry->machine.status().members(rank).incarnation() != request.worker().incarnation()) {
      Apply(*entry, entry->machine.WorkerLost(rank, "was restarted"));
    }
  }
  auto session = std::make_shared<Session>(request.worker());
  sessions_[name] = session;
  absl::FPrintF(stderr, "%s joined\n", name);
  Schedule();
  return session;
}

void Coordinator::Next(const std::shared_ptr<Session>& session,
                       Reply<v1::RegisterWorkerResponse> reply) {
  const absl::MutexLock lock(mutex_);
  session->waiting = std::move(reply);
  SendAssignment(*session);
}

void Coordinator::Close(Session& session) {
  const absl::MutexLock lock(mutex_);
  Remove(session, absl::StatusCode::kCancelled, "is gone: its connection closed");
}

absl::StatusOr<v1::HeartbeatResponse> Coordinator::Heartbeat(const v1::HeartbeatRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (request.has_rank()) {
    ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
    ZEROD_RETURN_IF_ERROR(entry->machine.Heartbeat(request.rank()));
    return v1::HeartbeatResponse();
  }
  if (!request.has_worker()) return absl::InvalidArgumentError("the heartbeat has no sender");
  ZEROD_ASSIGN_OR_RETURN(Session* const session, FindSession(request.worker()));
  session->silence = absl::ZeroDuration();
  return v1::HeartbeatResponse();
}

absl::StatusOr<v1::RetireWorkerResponse> Coordinator::RetireWorker(
    const v1::RetireWorkerRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Session* const session, FindSession(request.worker()));
  if (!std::exchange(session->retiring, true)) {
    absl::FPrintF(stderr, "%s wants to retire\n", request.worker().name());
  }
  Schedule();
  return v1::RetireWorkerResponse();
}

absl::StatusOr<Coordinator::Session*> Coordinator::FindSession(const v1::WorkerId& worker) {
  const auto found = sessions_.find(worker.name());
  if (found != sessions_.end() && found->second->worker.incarnation() == worker.incarnation()) {
    return found->second.get();
  }
  return absl::NotFoundError(absl::StrCat(worker.name(), " is not registered"));
}

void Coordinator::Tick() {
  const absl::MutexLock lock(mutex_);
  const Instant now = Now();
  const absl::Duration listened = lease_.Listened(now - std::exchange(last_tick_, now));
  std::vector<std::shared_ptr<Session>> frozen;
  for (const auto& [name, session] : sessions_) {
    session->silence += listened;
    if (session->silence > lease_.length) frozen.push_back(session);
  }
  for (const std::shared_ptr<Session>& session : frozen) {
    Remove(
        *session, absl::StatusCode::kDeadlineExceeded,
        absl::StrCat("is frozen: it sent no heartbeat for ", absl::FormatDuration(lease_.length)));
  }
  for (const std::unique_ptr<Entry>& entry : jobs_) Apply(*entry, entry->machine.Tick(listened));
  Schedule();
}

v1::JobStatus Coordinator::StatusOf(const Entry& entry) const {
  v1::JobStatus status = entry.machine.status();
  if (entry.machine.ended()) return status;
  for (const v1::WorkerId& worker : FreeWorkers()) status.add_free_workers(worker.name());
  if (entry.machine.queued() || entry.machine.recovering()) {
    status.set_reason(absl::StrCat(
        "waiting for workers: it ", entry.machine.queued() ? "needs " : "wants ",
        status.wanted_workers(), ", and the pool has ", status.free_workers_size(), " free"));
  }
  return status;
}

// Starts each waiting job that fits, oldest first, and tells everybody what has changed for them.
void Coordinator::Schedule() {
  const auto start_if_it_fits = [this](Entry& entry) {
    mutex_.AssertHeld();
    const std::vector<v1::WorkerId> free = FreeWorkers();
    ShowPool(entry, static_cast<int>(free.size()));
    const int count = entry.machine.WorkersToStart();
    if (count > 0) Commit(entry, entry.machine.Start(std::span(free).first(count)), Now());
    return count > 0;
  };
  // A job keeps its claim to its workers while it waits for the replacement of one.
  bool claimed = false;
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    if (entry->machine.recovering() && !start_if_it_fits(*entry)) claimed = true;
  }
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    if (entry->machine.queued() && !claimed) start_if_it_fits(*entry);
  }

  const int free = static_cast<int>(FreeWorkers().size());
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    if (entry->machine.ended()) continue;
    ShowPool(*entry, free);
    Wake(*entry);
  }
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    Session& session = *(next++)->second;
    if (session.retiring && !seats_.contains(session.worker.name())) {
      absl::FPrintF(stderr, "%s retired\n", session.worker.name());
      EndSession(session, EndOfStream());
    } else {
      SendAssignment(session);
    }
  }
}

void Coordinator::ShowPool(Entry& entry, int free) {
  JobMachine::Pool pool{.free = free};
  for (const v1::WorkerId& member : entry.machine.status().members()) {
    const absl::StatusOr<Session*> session = FindSession(member);
    if (session.ok() && (*session)->retiring) ++pool.retiring_members;
  }
  entry.machine.SetPool(pool);
}

void Coordinator::SeatMembers(Entry& entry) {
  std::erase_if(seats_, [&](const auto& seat) { return seat.second.entry == &entry; });
  if (!entry.machine.running()) return;
  const v1::JobStatus& status = entry.machine.status();
  for (int rank = 0; rank < status.members_size(); ++rank) {
    seats_[status.members(rank).name()] = {.entry = &entry, .rank = rank};
  }
}

std::vector<v1::WorkerId> Coordinator::FreeWorkers() const {
  std::vector<v1::WorkerId> free;
  for (const auto& [name, session] : sessions_) {
    if (!seats_.contains(name) && !session->retiring) free.push_back(session->worker);
  }
  return free;
}

void Coordinator::SendAssignment(Session& session) {
  if (!session.waiting) return;
  if (!session.end.ok()) {
    std::exchange(session.waiting, nullptr)(session.end);
    return;
  }
  v1::RegisterWorkerResponse response;
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  if (const auto found = seats_.find(session.worker.name()); found != seats_.end()) {
    const auto [entry, rank] = found->second;
    if (entry->machine.status().members(rank).incarnation() == session.worker.incarnation()) {
      *response.mutable_assignment() = entry->machine.AssignmentFor(rank);
    }
  }
  std::string assignment = response.assignment().SerializeAsString();
  if (assignment == session.sent_assignment) return;
  session.sent_assignment = std::move(assignment);
  std::exchange(session.waiting, nullptr)(std::move(response));
}

// `session` may be gone afterwards.
void Coordinator::EndSession(Session& session, absl::Status end) {
  const std::string name = session.worker.name();
  session.end = std::move(end);
  SendAssignment(session);
  sessions_.erase(name);
}

void Coordinator::Remove(Session& session, absl::StatusCode code, std::string_view how) {
  if (!session.end.ok()) return;
  const std::string name = session.worker.name();
  absl::FPrintF(stderr, "%s %s\n", name, how);
  EndSession(session, absl::Status(code, absl::StrCat(name, " ", how)));
  if (const auto found = seats_.find(name); found != seats_.end()) {
    const auto [entry, rank] = found->second;
    Apply(*entry, entry->machine.WorkerLost(rank, how));
  }
  Schedule();
}

}  // namespace zerod
