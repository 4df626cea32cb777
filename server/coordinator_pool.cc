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
  const auto found = sessions_.find(request.worker().name());
  if (found == sessions_.end() ||
      found->second->worker.incarnation() != request.worker().incarnation()) {
    return absl::NotFoundError(absl::StrCat(request.worker().name(), " is not registered"));
  }
  found->second->silence = absl::ZeroDuration();
  return v1::HeartbeatResponse();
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
}

v1::JobStatus Coordinator::StatusOf(const Entry& entry) const {
  v1::JobStatus status = entry.machine.status();
  if (entry.machine.queued()) {
    status.set_reason(absl::StrCat("waiting for workers: it needs ",
                                   entry.machine.job().spec().workers(), ", and the pool has ",
                                   FreeWorkers().size(), " free"));
  }
  return status;
}

// Starts each queued job that fits, oldest first, and tells everybody what has changed for them.
void Coordinator::Schedule() {
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    if (!entry->machine.queued()) continue;
    const std::vector<v1::WorkerId> free = FreeWorkers();
    const size_t wanted = entry->machine.job().spec().workers();
    if (free.size() < wanted) continue;
    Commit(*entry, entry->machine.Start(std::span(free).first(wanted)), Now());
  }
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    if (entry->machine.queued()) Wake(*entry);
  }
  for (const auto& [name, session] : sessions_) SendAssignment(*session);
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
    if (!seats_.contains(name)) free.push_back(session->worker);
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

void Coordinator::Remove(Session& session, absl::StatusCode code, std::string_view how) {
  if (!session.end.ok()) return;
  const std::string name = session.worker.name();
  session.end = absl::Status(code, absl::StrCat(name, " ", how));
  absl::FPrintF(stderr, "%s\n", session.end.message());
  SendAssignment(session);
  sessions_.erase(name);
  if (const auto found = seats_.find(name); found != seats_.end()) {
    const auto [entry, rank] = found->second;
    Apply(*entry, entry->machine.WorkerLost(rank, how));
  }
  Schedule();
}

}  // namespace zerod
