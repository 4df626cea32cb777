#include "server/cluster.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/conventions.h"
#include "rpc/job_status.h"
#include "server/pool/placement.h"

namespace zerod {

Cluster::Cluster(CommitQueue& commits, const ClusterOptions& options)
    : commits_(commits),
      lease_(options.lease),
      keep_ended_(options.keep_ended),
      users_(commits),
      jobs_(commits, lease_, options.max_queue),
      pool_(commits, lease_),
      tasks_(pool_, lease_),
      rendezvous_(commits) {}

absl::Status Cluster::Restore() {
  ZEROD_RETURN_IF_ERROR(users_.Restore());
  ZEROD_RETURN_IF_ERROR(jobs_.Restore());
  for (JobEntry* entry : jobs_.active()) {
    lineup_.Update(*entry);
    if (entry->machine.status().has_preparer()) AddPrepareTask(*entry);
    if (!entry->machine.running()) continue;
    ZEROD_ASSIGN_OR_RETURN(auto values, commits_.store().ReadRendezvous(entry->id()));
    rendezvous_.Restore(entry->id(), std::move(values));
    pool_.UpdateMembers(*entry);
  }
  Schedule();
  return absl::OkStatus();
}

void Cluster::Log(std::string_view user, std::string_view action) {
  commits_.Log(absl::StrCat(user.empty() ? "somebody" : user, " ", action));
}

absl::StatusOr<JobEntry*> Cluster::Submit(const v1::SubmitJobRequest& request) {
  const int64_t last = jobs_.last_sequence();
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, jobs_.Submit(request, caller_));
  if (entry->sequence() <= last) return entry;  // A repeat.
  lineup_.Update(*entry);
  if (!caller_.name.empty())
    CommitFor(caller_.name, *entry, {entry->machine.status()}, "Submitted");
  Schedule();
  return entry;
}

void Cluster::CommitFor(const std::string& user, JobEntry& entry, JobChange change,
                        std::string_view action) {
  if (change.events.empty() && !user.empty() && !action.empty())
    entry.machine.Note(change, v1::JOB_EVENT_KIND_ACTION, action);
  for (v1::JobEvent& event : change.events) event.set_user(user);
  Commit(entry, std::move(change));
}

void Cluster::Commit(JobEntry& entry, JobChange change, Instant now) {
  const JobMachine& machine = entry.machine;
  const bool changes_state = change.status.state() != machine.status().state();
  if (changes_state || !change.step) settled_ = false;
  const bool ran = machine.running();
  const bool ends_generation = change.ends_generation;
  if (std::ranges::count(change.events, v1::JOB_EVENT_KIND_SAVED, &v1::JobEvent::kind) > 0) {
    for (const v1::WorkerId& member : change.status.members())
      pool_.standings().Clear(member.name());
  }
  if (change.status.state() == v1::JOB_STATE_FAILED) pool_.standings().BlameJob(entry.id());
  jobs_.Commit(entry, std::move(change), now);
  lineup_.Update(entry);
  if (ends_generation) rendezvous_.EndGeneration(machine);
  if (ends_generation || machine.ended()) tasks_.WithdrawTasksOf(entry);
  if (changes_state && (ran || machine.running())) pool_.UpdateMembers(entry);
  if (changes_state && machine.ended()) Sweep(machine.job());
  entry.ranks.Wake();
  if (machine.running() || machine.ended()) return entry.watchers.Wake();
  changed_.push_back(jobs_.Share(entry));  // Schedule() follows, and finds what it waits for.
}

void Cluster::Apply(JobEntry& entry, Outcome outcome, Instant now) {
  if (!outcome) return;
  Commit(entry, Judge(entry, *std::move(outcome)), now);
  if (!entry.machine.running()) Schedule();
}

JobChange Cluster::Judge(const JobEntry& entry, JobChange change) {
  if (!change.culprit) return change;
  const std::string& name = entry.machine.status().members(change.culprit->rank).name();
  const absl::StatusOr<WorkerSession*> worker = pool_.Find(name);
  const Standing& standing = pool_.standings().AddFault(
      name, worker.ok() ? (*worker)->info() : v1::WorkerInfo(), entry.id(), *change.culprit);
  if (!IsWorkersFault(entry, pool_, standing)) return change;
  std::string cause = change.culprit->cause;
  if (standing.IsAsideFor(entry.id())) {
    absl::StrAppend(&cause, ". ", name, " is set aside for ", absl::FormatDuration(standing.term));
  }
  return entry.machine.Excuse(cause);
}

void Cluster::Schedule() {
  for (bool began = true; std::exchange(began, false);) {
    std::vector<JobEntry*> waiting = lineup_.Front();
    std::erase_if(
        waiting, [](auto* entry) { return entry->machine.prepared() || !entry->machine.queued(); });
    std::ranges::stable_sort(waiting, {}, [this](const JobEntry* entry) {
      return std::pair(-int64_t{entry->machine.status().priority()},
                       lineup_.UsageOf(entry->owner()));
    });
    for (JobEntry* entry : waiting) began = Prepare(*entry) || began;
  }
  const auto start = [this](JobEntry& entry, JobChange change) {
    Commit(entry, std::move(change));
  };
  while (PlaceJobs(lineup_, pool_, start)) {
  }
  const std::vector<JobEntry*> front = lineup_.Front();
  pool_.LeaseReplicas(front);
  settled_ = std::ranges::all_of(front, [](const JobEntry* entry) {
    const v1::JobStatus& status = entry->machine.status();
    return status.state() == v1::JOB_STATE_PAUSED ||
           (entry->machine.running() && status.members_size() == status.wanted_workers());
  });
  Announce();
}

void Cluster::ScheduleSoon() {
  constexpr size_t kLargePool = 256;
  settled_ = false;
  if (pool_.sessions().size() <= kLargePool || !changed_.empty()) Schedule();
}

void Cluster::Announce() {
  for (JobEntry* entry : lineup_.Front()) entry->watchers.Wake();
  for (const std::shared_ptr<JobEntry>& entry : std::exchange(changed_, {})) entry->watchers.Wake();
  pool_.Announce();
}

absl::StatusOr<std::shared_ptr<WorkerSession>> Cluster::AddWorker(
    const v1::RegisterWorkerRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(std::shared_ptr<WorkerSession> session, pool_.Add(request));
  const std::string& name = request.worker().name();
  if (const auto member = pool_.MemberNamed(name); member && !pool_.MemberOf(*session)) {
    const v1::WorkerId before = member->job->machine.status().members(member->rank);
    LoseReplicas(before, "was restarted");
    if (Outcome change = member->job->machine.WorkerLost(member->rank, "was restarted")) {
      Commit(*member->job, Judge(*member->job, *std::move(change)));
    }
  }
  tasks_.Resume(request.worker());
  commits_.Log(name + " joined");
  ScheduleSoon();
  return session;
}

void Cluster::RetireWorker(WorkerSession& session) {
  if (session.retiring()) return;
  pool_.Retire(session);
  commits_.Log(session.id().name() + " wants to retire");
  // Preparing may take hours, and another worker can begin again. The other tasks are waited for.
  for (const auto& [id, task] : std::map(session.tasks())) {
    if (task.has_prepare()) WithdrawPreparation(*jobs_.Find(task.prepare().job_id()).value());
  }
  Schedule();
}

void Cluster::LoseWorker(WorkerSession& session, absl::StatusCode code, std::string_view how) {
  const std::string what = absl::StrCat(session.id().name(), " ", how);
  settled_ = false;
  commits_.Log(what);
  LoseReplicas(session.id(), how);
  const std::optional<WorkerPool::Member> member = pool_.MemberOf(session);
  const std::map<uint64_t, v1::Task> tasks = session.tasks();
  // A host's workers are found dead one by one, and a job may be sent to each in turn. One that was
  // in the pool at the job's last loss, and has given no sign of its work, may have died then.
  // There are only so many of those, so to forgive them makes no endless loop.
  const auto was_there = [joined = session.join_time()](const JobEntry& entry) {
    return joined < entry.last_loss_time;
  };
  bool has_fault = false;  // One loss is one fault, however many jobs it hits.
  if (member) {
    JobEntry& entry = *member->job;
    if (Outcome change = entry.machine.WorkerLost(member->rank, how, was_there(entry))) {
      has_fault = change->culprit.has_value();
      if (has_fault) entry.last_loss_time = WallTime();
      Commit(entry, Judge(entry, *std::move(change)));
    }
  }
  const std::string name = session.id().name();
  const v1::WorkerInfo info = session.info();
  pool_.Remove(session, absl::Status(code, what));
  const auto is_excused = [&](JobEntry& entry) {
    if (was_there(entry) && entry.preparer_says.empty()) return true;
    entry.last_loss_time = WallTime();
    if (!std::exchange(has_fault, true)) {
      pool_.standings().AddFault(name, info, entry.id(),
                                 {.cause = what, .worker_lost = true, .joined = true});
    }
    return IsWorkersFault(entry, pool_, pool_.standings().Of(name));
  };
  for (const auto& [id, task] : tasks) {
    JobEntry* entry = task.has_prepare() ? jobs_.Find(task.prepare().job_id()).value() : nullptr;
    if (entry != nullptr && is_excused(*entry)) {
      WithdrawPreparation(*entry);
    } else {
      tasks_.End(id, absl::AbortedError(what));
    }
  }
}

void Cluster::LoseReplicas(const v1::WorkerId& worker, std::string_view how) {
  for (JobEntry* entry : lineup_.Front()) {
    if (Outcome change = entry->machine.HolderLost(worker, how)) Commit(*entry, *std::move(change));
  }
}

void Cluster::Tick() {
  const Instant now = SteadyNow();
  const absl::Duration listened = lease_.Listened(now - std::exchange(last_tick_, now));
  for (const std::shared_ptr<WorkerSession>& frozen : pool_.Tick(listened)) {
    LoseWorker(
        *frozen, absl::StatusCode::kDeadlineExceeded,
        absl::StrCat("is frozen: it sent no heartbeat for ", absl::FormatDuration(lease_.length)));
  }
  const auto is_fading = [this](const v1::WorkerId& worker) { return pool_.IsFading(worker); };
  lineup_.Tick(listened);
  for (JobEntry* entry : lineup_.Front()) {
    entry->refusals.Tick(listened);
    Outcome outcome = entry->machine.Tick(listened);
    // When a host freezes, a rank's lease may end just before its worker's. To roll back for the
    // rank would start the job on that worker again, and make two faults of one.
    if (outcome && outcome->ends_generation &&
        std::ranges::any_of(entry->machine.status().members(), is_fading)) {
      continue;
    }
    Apply(*entry, std::move(outcome));
  }
  tasks_.Tick(listened);
  settled_ ? Announce() : Schedule();
  jobs_.Unload();
  if (keep_ended_ != absl::InfiniteDuration())
    jobs_.DeleteEndedBefore(WallTime() - absl::ToDoubleSeconds(keep_ended_));
}

bool Cluster::Prepare(JobEntry& entry) {
  const JobMachine& machine = entry.machine;
  const bool begins = !machine.status().has_preparer();
  if (begins) {
    const WorkerSession* worker = ChoosePreparer(entry, pool_);
    if (worker == nullptr) {
      entry.waits_for = DescribeWaitForPreparer(entry, pool_);
      return false;
    }
    Commit(entry, machine.BeginPreparing(worker->id(), tasks_.NewId()));
    AddPrepareTask(entry);
  }
  entry.waits_for = absl::StrCat(machine.status().preparer().name(), " is preparing it",
                                 entry.preparer_says.empty() ? "" : ": ", entry.preparer_says);
  return begins;
}

void Cluster::AddPrepareTask(JobEntry& entry) {
  const JobMachine& machine = entry.machine;
  TaskEntry task{.job = &entry, .worker = machine.status().preparer()};
  task.work.set_id(machine.status().prepare_task());
  v1::PrepareTask& prepare = *task.work.mutable_prepare();
  prepare.set_job_id(entry.id());
  *prepare.mutable_request() = machine.FullRequest();
  for (const JobEntry* other : jobs_.active()) {
    if (other != &entry) prepare.add_busy_out_dirs(OutDirOf(other->machine.job()));
  }
  // Those that the job still waits for may yet start on that host too.
  int64_t on_host =
      std::max<int64_t>(prepare.request().min_workers() - std::ssize(pool_.sessions()), 0);
  if (const absl::StatusOr<WorkerSession*> preparer = pool_.Find(task.worker); preparer.ok()) {
    for (const auto& [name, session] : pool_.sessions()) {
      if (session->info().host() == (*preparer)->info().host()) ++on_host;
    }
  }
  prepare.set_workers_on_host(static_cast<int>(std::max<int64_t>(on_host, 1)));
  task.on_progress = [this, &entry](std::string_view line) {
    entry.preparer_says = line;
    const v1::JobStatus& status = entry.machine.status();
    pool_.SetTaskWaits(status.preparer(), status.prepare_task(),
                       line.starts_with(kPreparationWaits));
    Schedule();
  };
  task.on_end = [this, &entry](const absl::Status& status, const v1::FinishTaskRequest* result) {
    Commit(entry, EndPreparing(entry, status, result));
  };
  entry.preparer_says.clear();
  tasks_.Add(std::move(task));
}

JobChange Cluster::EndPreparing(JobEntry& entry, const absl::Status& status,
                                const v1::FinishTaskRequest* result) {
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  const JobMachine& machine = entry.machine;
  const v1::WorkerId& worker = machine.status().preparer();
  if (result == nullptr) return machine.PreparerLost(status.message());
  if (!status.ok() && result->declined()) {
    entry.refusals.Add(worker, absl::StrCat("declined: ", status.message()), lease_);
    const bool others = pool_.Choose(Needs::Of(machine.job()), entry.refusals) != nullptr;
    return others ? machine.StopPreparing() : machine.Failure(kInvalid, status.message());
  }
  if (!status.ok()) return machine.Failure(status.code(), status.message());
  if (!result->has_prepared()) {
    return machine.Failure(absl::StatusCode::kInternal,
                           worker.name() + " prepared it, but sent no spec");
  }
  const absl::StatusOr<WorkerSession*> preparer = pool_.Find(worker);
  JobChange change =
      machine.Prepared(result->prepared(), preparer.ok() ? (*preparer)->info().device() : "");
  if (!change.spec) return change;
  // The worker has followed the links.
  const absl::Status free = jobs_.folders().CheckOutputsAreFree(*change.spec, entry.id());
  return free.ok() ? change : machine.Failure(kInvalid, free.message());
}

// `zerod train` sees to its own job. With no worker for it, the next job in the folder does.
void Cluster::Sweep(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  if (!job.has_request() || status.start_time() == 0 || status.state() == v1::JOB_STATE_SUCCEEDED) {
    return;
  }
  TaskEntry task{.needs = {.writes = {OutDirOf(job)}}};
  const WorkerSession* worker = pool_.Choose(task.needs, {});
  if (worker == nullptr) return;
  task.worker = worker->id();
  task.work.set_id(tasks_.NewId());
  task.work.mutable_sweep();
  *task.work.mutable_folder() = FolderOf(job);
  tasks_.Add(std::move(task));
}

void Cluster::WithdrawPreparation(JobEntry& entry) {
  tasks_.WithdrawTasksOf(entry);
  Commit(entry, entry.machine.StopPreparing());
}

}  // namespace zerod
