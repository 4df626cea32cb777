// The coordinator's workers: who is there, what each is told, and whose lease has run out.

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "host/clock.h"
#include "server/coordinator.h"
#include "server/jobs/input_check.h"

namespace zerod {

absl::StatusOr<std::shared_ptr<WorkerSession>> Coordinator::Open(
    const v1::RegisterWorkerRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckWorker(request.worker(), request.info()));
  const std::string& name = request.worker().name();
  auto session = std::make_shared<WorkerSession>(request.worker(), request.info(),
                                                 OfferOf(request.info()), WallTime());
  const absl::MutexLock lock(mutex_);
  if (WorkerSession* same = FindSession(request.worker())) {
    session->retiring = same->retiring;
    EndSession(*same, absl::CancelledError(name + " has connected again"));
  }
  if (sessions_.contains(name)) {
    absl::FPrintF(stderr, "refused a second worker named %s\n", name);
    return absl::AlreadyExistsError(
        absl::StrCat("a worker named '", name, "' is connected already: choose another name"));
  }
  if (std::ssize(sessions_) >= kMaxWorkers) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the pool has ", kMaxWorkers, " workers, which is the limit"));
  }
  if (const auto found = seats_.find(name); found != seats_.end() && SeatOf(*session) == nullptr) {
    const auto [entry, rank] = found->second;
    Apply(*entry, entry->machine.WorkerLost(rank, "was restarted"));
  }
  sessions_[name] = session;
  for (const auto& [id, task] : tasks_) {
    if (FindSession(task.worker) == session.get()) session->tasks.insert(id);
  }
  absl::FPrintF(stderr, "%s joined\n", name);
  Schedule();
  return session;
}

void Coordinator::Next(const std::shared_ptr<WorkerSession>& session,
                       Reply<v1::RegisterWorkerResponse> reply) {
  const absl::MutexLock lock(mutex_);
  session->waiting = std::move(reply);
  Tell(*session);
}

void Coordinator::Close(WorkerSession& session) {
  const absl::MutexLock lock(mutex_);
  if (!session.end.ok()) return;
  Remove(session, absl::StatusCode::kCancelled, "is gone: its connection closed");
  Schedule();
}

absl::StatusOr<v1::HeartbeatResponse> Coordinator::Heartbeat(const v1::HeartbeatRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (request.has_rank()) {
    ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
    ZEROD_RETURN_IF_ERROR(
        entry->machine.Heartbeat(request.rank(), request.collective(), request.collective_label()));
    return v1::HeartbeatResponse();
  }
  if (!request.has_worker()) return absl::InvalidArgumentError("the heartbeat has no sender");
  WorkerSession* const session = FindSession(request.worker());
  if (session == nullptr)
    return absl::NotFoundError(request.worker().name() + " is not registered");
  session->silence = absl::ZeroDuration();
  return v1::HeartbeatResponse();
}

absl::StatusOr<v1::RetireWorkerResponse> Coordinator::RetireWorker(
    const v1::RetireWorkerRequest& request) {
  const absl::MutexLock lock(mutex_);
  WorkerSession* const session = FindSession(request.worker());
  if (session == nullptr)
    return absl::NotFoundError(request.worker().name() + " is not registered");
  Retire(*session);
  return v1::RetireWorkerResponse();
}

absl::StatusOr<v1::DrainWorkerResponse> Coordinator::DrainWorker(
    const v1::DrainWorkerRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(WorkerSession* const session, FindSession(request.name()));
  Retire(*session);
  return v1::DrainWorkerResponse();
}

// `session` may be gone afterwards.
void Coordinator::Retire(WorkerSession& session) {
  if (std::exchange(session.retiring, true)) return;
  session.has_news = true;
  absl::FPrintF(stderr, "%s wants to retire\n", session.worker.name());
  // Preparing may take hours, and another worker can begin again. The other tasks are waited for.
  for (const uint64_t id : std::set<uint64_t>(session.tasks)) {
    if (!tasks_.at(id).order.has_prepare()) continue;
    JobEntry& entry = *UnlistTask(id).job;
    Commit(entry, entry.machine.StopPreparing());
  }
  Schedule();
}

WorkerSession* Coordinator::FindSession(const v1::WorkerId& worker) const {
  const auto found = sessions_.find(worker.name());
  const bool same =
      found != sessions_.end() && found->second->worker.incarnation() == worker.incarnation();
  return same ? found->second.get() : nullptr;
}

absl::StatusOr<WorkerSession*> Coordinator::FindSession(const std::string& name) const {
  const auto found = sessions_.find(name);
  if (found != sessions_.end()) return found->second.get();
  return absl::NotFoundError(absl::StrCat("no worker named '", name, "' is connected"));
}

const Coordinator::Seat* Coordinator::SeatOf(const WorkerSession& session) const {
  const auto found = seats_.find(session.worker.name());
  if (found == seats_.end()) return nullptr;
  const Seat& seat = found->second;
  const uint64_t member = seat.entry->machine.status().members(seat.rank).incarnation();
  return member == session.worker.incarnation() ? &seat : nullptr;
}

void Coordinator::Tick() {
  const absl::MutexLock lock(mutex_);
  const Instant now = SteadyNow();
  const absl::Duration listened = lease_.Listened(now - std::exchange(last_tick_, now));
  std::vector<std::shared_ptr<WorkerSession>> frozen;
  for (const auto& [name, session] : sessions_) {
    session->silence += listened;
    if (session->silence > lease_.length) frozen.push_back(session);
  }
  for (const std::shared_ptr<WorkerSession>& session : frozen) {
    Remove(
        *session, absl::StatusCode::kDeadlineExceeded,
        absl::StrCat("is frozen: it sent no heartbeat for ", absl::FormatDuration(lease_.length)));
  }
  const auto is_fading = [this](const v1::WorkerId& member) {
    mutex_.AssertHeld();
    const WorkerSession* session = FindSession(member);
    return session != nullptr && session->silence > lease_.length / 2;
  };
  for (JobEntry* entry : std::vector<JobEntry*>(active_)) {
    for (auto& [worker, term] : entry->refusal_terms) {
      term.left -= listened;
      if (term.left < absl::ZeroDuration()) entry->refusals.erase(worker);
    }
    Outcome outcome = entry->machine.Tick(listened);
    // When a host freezes, a rank's lease may end just before its worker's. To go back for the rank
    // would start the job on that worker again, and make two faults of one.
    if (outcome && outcome->ends_generation &&
        std::ranges::any_of(entry->machine.status().members(), is_fading)) {
      continue;
    }
    Apply(*entry, std::move(outcome));
  }
  TickTasks(listened);
  Schedule();
}

void Coordinator::SeatMembers(JobEntry& entry) {
  const auto note = [this](const std::string& name) {
    mutex_.AssertHeld();
    const auto found = sessions_.find(name);
    if (found != sessions_.end()) found->second->has_news = true;
  };
  std::erase_if(seats_, [&](const auto& seat) {
    if (seat.second.entry == &entry) note(seat.first);
    return seat.second.entry == &entry;
  });
  if (!entry.machine.running()) return;
  const v1::JobStatus& status = entry.machine.status();
  for (int rank = 0; rank < status.members_size(); ++rank) {
    seats_[status.members(rank).name()] = {.entry = &entry, .rank = rank};
    note(status.members(rank).name());
  }
  std::erase_if(free_workers_, [this](const std::string& name) {
    mutex_.AssertHeld();
    return seats_.contains(name);
  });
}

void Coordinator::TellWorkers() {
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    WorkerSession& session = *(next++)->second;
    if (session.retiring && session.tasks.empty() && !seats_.contains(session.worker.name())) {
      absl::FPrintF(stderr, "%s retired\n", session.worker.name());
      EndSession(session, EndOfStream());
    } else {
      Tell(session);
    }
  }
}

void Coordinator::Tell(WorkerSession& session) {
  if (!session.waiting) return;
  if (!session.end.ok()) {
    std::exchange(session.waiting, nullptr)(session.end);
    return;
  }
  if (!std::exchange(session.has_news, false)) return;
  v1::RegisterWorkerResponse response;
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  response.set_draining(session.retiring);
  if (const Seat* seat = SeatOf(session)) {
    *response.mutable_assignment() = seat->entry->machine.AssignmentFor(seat->rank);
  }
  for (const uint64_t id : session.tasks) *response.add_tasks() = tasks_.at(id).order;
  std::string bytes = response.SerializeAsString();
  if (bytes == session.sent) return;
  session.sent = std::move(bytes);
  std::exchange(session.waiting, nullptr)(std::move(response));
}

// `session` may be gone afterwards.
void Coordinator::EndSession(WorkerSession& session, absl::Status end) {
  const std::string name = session.worker.name();
  session.end = std::move(end);
  Tell(session);
  sessions_.erase(name);
}

void Coordinator::Remove(WorkerSession& session, absl::StatusCode code, std::string_view how) {
  const std::string what = absl::StrCat(session.worker.name(), " ", how);
  absl::FPrintF(stderr, "%s\n", what);
  const Seat* const seated = SeatOf(session);
  const Seat seat = seated == nullptr ? Seat() : *seated;
  const std::set<uint64_t> tasks = session.tasks;
  // A host's workers are found dead one by one, and a job may be sent to each in turn. One that was
  // in the pool at the job's last loss, and has given no sign of its work, may have died then.
  // There are only so many of those, so to forgive them makes no endless loop.
  const auto was_there = [joined = session.join_time](const JobEntry& entry) {
    return joined < entry.last_loss_time;
  };
  EndSession(session, absl::Status(code, what));
  for (const uint64_t id : tasks) {
    if (JobEntry* const entry = tasks_.at(id).job) {  // It prepares that job.
      if (was_there(*entry) && entry->preparer_says.empty()) {
        UnlistTask(id);
        Commit(*entry, entry->machine.StopPreparing());
        continue;
      }
      entry->last_loss_time = WallTime();
    }
    EndTask(id, absl::AbortedError(what));
  }
  if (seat.entry == nullptr) return;
  JobEntry& entry = *seat.entry;
  if (Outcome change = entry.machine.WorkerLost(seat.rank, how, was_there(entry))) {
    if (change->status.recoveries() > entry.machine.status().recoveries()) {
      entry.last_loss_time = WallTime();
    }
    Commit(entry, *std::move(change));
  }
}

}  // namespace zerod
