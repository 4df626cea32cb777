#include "server/pool/worker_pool.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/jobs/input_check.h"
#include "server/jobs/limits.h"

namespace zerod {

bool WorkerSession::preparing() const {
  return std::ranges::any_of(tasks_, [this](const auto& task) {
    return task.second.has_prepare() && !waiting_tasks_.contains(task.first);
  });
}

absl::StatusOr<std::shared_ptr<WorkerSession>> WorkerPool::Add(
    const v1::RegisterWorkerRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckWorker(request.worker(), request.info()));
  const std::string& name = request.worker().name();
  auto session = std::make_shared<WorkerSession>(request);
  if (WorkerSession* same = Connected(request.worker())) {
    session->retiring_ = same->retiring_;
    Remove(*same, absl::CancelledError(name + " has connected again"));
  }
  if (sessions_.contains(name)) {
    commits_.Log("refused a second worker named " + name);
    return absl::AlreadyExistsError(
        absl::StrCat("a worker named '", name, "' is connected already: choose another name"));
  }
  if (std::ssize(sessions_) >= kMaxWorkers) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the pool has ", kMaxWorkers, " workers, which is the limit"));
  }
  standings_.OnJoin(name, request.info(),
                    [this](const std::string& other) { return sessions_.contains(other); });
  sessions_[name] = session;
  if (kinds_.try_emplace(session->offer_, session->info_).first->second.workers++ == 0)
    ++kinds_version_;
  free_workers_.reset();
  return session;
}

void WorkerPool::Remove(WorkerSession& session, absl::Status end) {
  session.end_ = std::move(end);
  Tell(session);
  if (--kinds_.at(session.offer_).workers == 0) {
    kinds_.erase(session.offer_);
    ++kinds_version_;
  }
  sessions_.erase(sessions_.find(session.id_.name()));
  free_workers_.reset();
}

void WorkerPool::Retire(WorkerSession& session) {
  session.retiring_ = session.has_news_ = true;
  free_workers_.reset();
}

WorkerSession* WorkerPool::Connected(const v1::WorkerId& worker) const {
  const auto found = sessions_.find(worker.name());
  const bool same =
      found != sessions_.end() && found->second->id_.incarnation() == worker.incarnation();
  return same ? found->second.get() : nullptr;
}

absl::StatusOr<WorkerSession*> WorkerPool::Find(const v1::WorkerId& worker) const {
  if (WorkerSession* session = Connected(worker)) return session;
  return absl::NotFoundError(worker.name() + " is not registered");
}

absl::StatusOr<WorkerSession*> WorkerPool::Find(const std::string& name) const {
  const auto found = sessions_.find(name);
  if (found != sessions_.end()) return found->second.get();
  return absl::NotFoundError(absl::StrCat("no worker named '", name, "' is connected"));
}

const WorkerSession* WorkerPool::Choose(const Needs& needs, const Refusals& refusals,
                                        bool to_prepare) const {
  const WorkerSession* best = nullptr;
  std::tuple<int, size_t, bool> least_load;
  for (const auto& [name, session] : sessions_) {
    const std::tuple load(standings_.Of(name).faults, session->tasks_.size(),
                          members_.contains(name));
    if (session->retiring_ || (best != nullptr && load >= least_load) ||
        refusals.Find(session->id_) != nullptr || (to_prepare && session->preparing()) ||
        !needs.Lack(session->info_).empty()) {
      continue;
    }
    best = session.get();
    least_load = load;
  }
  return best;
}

std::vector<std::shared_ptr<WorkerSession>> WorkerPool::Tick(absl::Duration listened) {
  standings_.Tick(listened);
  std::vector<std::shared_ptr<WorkerSession>> frozen;
  for (const auto& [name, session] : sessions_) {
    session->silence_ += listened;
    if (session->silence_ > lease_.length) frozen.push_back(session);
  }
  return frozen;
}

bool WorkerPool::IsFading(const v1::WorkerId& worker) const {
  const WorkerSession* session = Connected(worker);
  return session != nullptr && session->silence_ > lease_.length / 2;
}

void WorkerPool::UpdateMembers(JobEntry& job) {
  const auto note = [this](const std::string& name) {
    const auto found = sessions_.find(name);
    if (found != sessions_.end()) found->second->has_news_ = true;
    free_workers_.reset();
  };
  std::erase_if(members_, [&](const auto& member) {
    if (member.second.job == &job) note(member.first);
    return member.second.job == &job;
  });
  if (!job.machine.running()) return;
  const v1::JobStatus& status = job.machine.status();
  for (int rank = 0; rank < status.members_size(); ++rank) {
    members_[status.members(rank).name()] = {.job = &job, .rank = rank};
    note(status.members(rank).name());
  }
}

std::optional<WorkerPool::Member> WorkerPool::MemberNamed(const std::string& name) const {
  const auto found = members_.find(name);
  return found == members_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<WorkerPool::Member> WorkerPool::MemberOf(const WorkerSession& session) const {
  const std::optional<Member> member = MemberNamed(session.id_.name());
  if (!member) return member;
  const v1::WorkerId& holder = member->job->machine.status().members(member->rank);
  return holder.incarnation() == session.id_.incarnation() ? member : std::nullopt;
}

const std::vector<std::string>& WorkerPool::free_workers() const {
  if (free_workers_) return *free_workers_;
  std::vector<std::string>& names = free_workers_.emplace();
  for (const auto& [name, session] : sessions_) {
    if (!session->retiring_ && !members_.contains(name)) names.push_back(name);
  }
  return names;
}

void WorkerPool::LeaseReplicas(std::span<JobEntry* const> jobs) {
  absl::flat_hash_map<const WorkerSession*, std::vector<v1::ReplicaLease>> leases;
  for (const auto& [name, session] : sessions_) session->serves_replica_ = false;
  for (const JobEntry* entry : jobs) {
    const JobMachine& machine = entry->machine;
    if (!machine.replicates()) continue;
    const v1::JobStatus& status = machine.status();
    v1::ReplicaLease lease;
    lease.set_job_id(entry->id());
    lease.set_key(machine.job().replica_key());
    lease.set_generation(status.generation());
    for (const v1::WorkerId& member : status.members()) leases[Connected(member)].push_back(lease);
    if (status.replica().generation() == status.generation()) continue;
    lease.set_generation(status.replica().generation());
    lease.set_step(status.replica().step_state().step());
    for (const v1::ReplicaShard& shard : status.replica().shards()) {
      WorkerSession* holder = shard.worker_lost() ? nullptr : Connected(shard.worker());
      leases[holder].push_back(lease);
      if (holder != nullptr && machine.running()) holder->serves_replica_ = true;
    }
  }
  const auto same = [](const v1::ReplicaLease& a, const v1::ReplicaLease& b) {
    return a.job_id() == b.job_id() && a.generation() == b.generation() && a.step() == b.step();
  };
  for (const auto& [name, session] : sessions_) {
    std::vector<v1::ReplicaLease>& now = leases[session.get()];
    if (std::ranges::equal(now, session->replicas_, same)) continue;
    session->replicas_ = std::move(now);
    session->has_news_ = true;
  }
}

void WorkerPool::GiveTask(const v1::WorkerId& worker, const v1::Task& task) {
  if (WorkerSession* session = Connected(worker)) {
    session->tasks_[task.id()] = task;
    session->has_news_ = true;
  }
}

void WorkerPool::WithdrawTask(const v1::WorkerId& worker, uint64_t task_id) {
  if (WorkerSession* session = Connected(worker)) {
    session->tasks_.erase(task_id);
    session->waiting_tasks_.erase(task_id);
    session->has_news_ = true;
  }
}

void WorkerPool::SetTaskWaits(const v1::WorkerId& worker, uint64_t task_id, bool waits) {
  if (WorkerSession* session = Connected(worker)) {
    session->waiting_tasks_.erase(task_id);
    if (waits) session->waiting_tasks_.insert(task_id);
  }
}

void WorkerPool::Next(WorkerSession& session, Reply<v1::RegisterWorkerResponse> reply) {
  session.waiting_ = std::move(reply);
  Tell(session);
}

void WorkerPool::Announce() {
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    WorkerSession& session = *(next++)->second;
    if (session.retiring_ && session.tasks_.empty() && !session.serves_replica_ &&
        !members_.contains(session.id_.name())) {
      commits_.Log(session.id_.name() + " retired");
      Remove(session, EndOfStream());
    } else {
      Tell(session);
    }
  }
}

void WorkerPool::Tell(WorkerSession& session) {
  if (!session.waiting_) return;
  if (!session.connected()) {
    std::exchange(session.waiting_, nullptr)(session.end_);
    return;
  }
  if (!std::exchange(session.has_news_, false)) return;
  v1::RegisterWorkerResponse response;
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  response.set_draining(session.retiring_);
  if (const std::optional<Member> member = MemberOf(session)) {
    const JobMachine& machine = member->job->machine;
    *response.mutable_assignment() = machine.AssignmentFor(member->rank);
    if (machine.job().has_request() || machine.status().start_step() > 0) {
      response.set_used_out_dir(machine.job().spec().out_dir());
    }
  }
  for (const auto& [id, task] : session.tasks_) *response.add_tasks() = task;
  response.mutable_replicas()->Assign(session.replicas_.begin(), session.replicas_.end());
  std::string bytes = response.SerializeAsString();
  if (bytes == session.sent_) return;
  session.sent_ = std::move(bytes);
  std::exchange(session.waiting_, nullptr)(std::move(response));
}

}  // namespace zerod
