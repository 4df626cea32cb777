// The queue: each job is prepared by a worker, gets its share of the pool, or says what it waits
// for.

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job_bounds.h"
#include "server/coordinator.h"
#include "server/jobs/scheduler.h"

namespace zerod {
namespace {

// The workers that are to stay. Most are alike, so a job's needs are held against one of each kind.
class Pool {
 public:
  void Add(const WorkerSession& session) {
    sessions_.push_back(&session);
    const auto [found, is_new] = kind_numbers_.emplace(session.offer, samples_.size());
    if (is_new) samples_.push_back(&session.info);
    kinds_.push_back(found->second);
  }

  const WorkerSession& operator[](size_t worker) const { return *sessions_[worker]; }

  std::vector<bool> UsableBy(const JobEntry& entry) const {
    const Needs needs = Needs::Of(entry.machine.job());
    std::vector<bool> by_kind(samples_.size());
    for (size_t i = 0; i < by_kind.size(); ++i) by_kind[i] = needs.Lack(*samples_[i]).empty();
    std::vector<bool> usable(sessions_.size());
    for (size_t i = 0; i < usable.size(); ++i) {
      usable[i] = by_kind[kinds_[i]] && RefusalOf(entry, i) == nullptr;
    }
    return usable;
  }

  // A clause on the workers that are not `usable`, if there are any.
  std::string DescribeUnusable(const JobEntry& entry, const std::vector<bool>& usable) const {
    const size_t first = std::ranges::find(usable, false) - usable.begin();
    if (first == usable.size()) return "";
    const absl::Status* refusal = RefusalOf(entry, first);
    return absl::StrCat("; ", std::ranges::count(usable, false),
                        " cannot run it: ", sessions_[first]->worker.name(), " ",
                        refusal != nullptr
                            ? std::string(refusal->message())
                            : Needs::Of(entry.machine.job()).Lack(sessions_[first]->info));
  }

 private:
  const absl::Status* RefusalOf(const JobEntry& entry, size_t worker) const {
    if (entry.refusals.empty()) return nullptr;
    const v1::WorkerId& id = sessions_[worker]->worker;
    const auto found = entry.refusals.find({id.name(), id.incarnation()});
    return found == entry.refusals.end() ? nullptr : &found->second;
  }

  std::vector<const WorkerSession*> sessions_;
  std::vector<size_t> kinds_;
  std::vector<const v1::WorkerInfo*> samples_;
  absl::flat_hash_map<std::string_view, size_t> kind_numbers_;
};

std::string DescribeWait(const Claim& claim, const Share& share,
                         const std::vector<JobEntry*>& claimants) {
  constexpr size_t kMostNamed = 5;
  const bool short_of_least = share.free < claim.min_workers;
  std::string text =
      absl::StrCat("waiting for workers: it ", short_of_least ? "needs " : "wants ",
                   short_of_least ? claim.min_workers : std::min(claim.had, claim.max_workers),
                   ", and the pool has ", share.free, " free");
  if (share.blockers.empty()) return text;
  std::vector<std::string> ids;
  for (size_t i = 0; i < std::min(share.blockers.size(), kMostNamed); ++i) {
    ids.push_back(claimants[share.blockers[i]]->machine.job().id());
  }
  return absl::StrCat(text, "; ", share.usable - share.free, " taken by ",
                      ids.size() == 1 ? "job " : "jobs ", absl::StrJoin(ids, ", "),
                      share.blockers.size() > kMostNamed ? " and others" : "");
}

// For a generation on `members`. `busy` has them, and the workers of the other running jobs. A job
// may have been prepared before any of those joined.
int ThreadsFor(const v1::JobSpec& spec, std::span<const v1::WorkerInfo* const> members,
               std::span<const v1::WorkerInfo* const> busy) {
  const auto most = spec.description().find(kMostThreadsKey);
  int threads = 0;
  if (most == spec.description().end() || !absl::SimpleAtoi(most->second, &threads)) {
    return spec.threads();
  }
  std::map<std::string_view, int> on_host;
  for (const v1::WorkerInfo* worker : busy) ++on_host[worker->host()];
  for (const v1::WorkerInfo* member : members) {
    threads = std::min(threads, member->threads() / on_host.at(member->host()));
  }
  return std::max(threads, 1);
}

}  // namespace

void Coordinator::Schedule() {
  for (JobEntry* entry : std::vector<JobEntry*>(active_)) {
    if (!entry->machine.prepared() && entry->machine.queued()) Prepare(*entry);
  }
  while (ShareOutWorkers()) {
  }
  for (JobEntry* entry : active_) entry->watchers.Wake();
  TellWorkers();
}

bool Coordinator::ShareOutWorkers() {
  std::vector<JobEntry*> claimants;
  absl::flat_hash_map<const JobEntry*, int> numbers;
  for (JobEntry* entry : active_) {
    const JobMachine& machine = entry->machine;
    if (!machine.prepared() || machine.status().state() == v1::JOB_STATE_PAUSED) continue;
    numbers[entry] = static_cast<int>(claimants.size());
    claimants.push_back(entry);
  }
  Pool pool;
  std::vector<int> holders;
  std::vector<int> retiring(claimants.size());
  free_workers_.clear();
  for (const auto& [name, session] : sessions_) {
    const auto seat = seats_.find(name);
    const int holder = seat == seats_.end() ? kNoJob : numbers.at(seat->second.entry);
    if (session->retiring) {
      if (holder != kNoJob) ++retiring[holder];
      continue;
    }
    pool.Add(*session);
    holders.push_back(holder);
    if (holder == kNoJob) free_workers_.push_back(name);
  }
  std::vector<Claim> claims;
  claims.reserve(claimants.size());
  for (size_t job = 0; job < claimants.size(); ++job) {
    claims.push_back(claimants[job]->machine.ClaimOnPool(retiring[job]));
    claims.back().usable = pool.UsableBy(*claimants[job]);
  }

  const std::vector<Share> shares = Allot(claims, holders);
  bool started = false;
  for (size_t job = 0; job < claimants.size(); ++job) {
    JobEntry& entry = *claimants[job];
    const Share& share = shares[job];
    entry.machine.SetPool({.free = static_cast<int>(share.workers.size()),
                           .retiring_members = retiring[job],
                           .surplus = share.surplus});
    if (entry.machine.running()) continue;
    std::vector<v1::WorkerId> workers;
    std::vector<std::string> hosts;
    std::vector<const v1::WorkerInfo*> members;
    for (const int worker : std::span(share.workers).first(entry.machine.WorkersToStart())) {
      workers.push_back(pool[worker].worker);
      hosts.push_back(pool[worker].info.host());
      members.push_back(&pool[worker].info);
    }
    if (workers.empty()) {
      entry.waits_for = DescribeWait(claims[job], share, claimants) +
                        pool.DescribeUnusable(entry, claims[job].usable);
      continue;
    }
    std::vector<const v1::WorkerInfo*> busy = members;
    for (const auto& [name, session] : sessions_) {
      if (seats_.contains(name)) busy.push_back(&session->info);
    }
    JobChange change = entry.machine.Start(workers, hosts);
    const v1::JobSpec& spec = entry.machine.job().spec();
    if (const int threads = ThreadsFor(spec, members, busy); threads != spec.threads()) {
      change.spec.emplace(spec).set_threads(threads);
    }
    Commit(entry, std::move(change));
    started = true;
  }
  return started;
}

void Coordinator::Prepare(JobEntry& entry) {
  const JobMachine& machine = entry.machine;
  if (!machine.status().has_preparer()) {
    const Needs needs = Needs::Of(machine.job());
    if (const WorkerSession* worker = ChooseWorker(needs, entry.refusals, /*to_prepare=*/true)) {
      Commit(entry, machine.BeginPreparing(worker->worker, NewTaskId()));
      AddPrepareTask(entry);
    }
  }
  if (machine.status().has_preparer()) {
    entry.waits_for = absl::StrCat(machine.status().preparer().name(), " is preparing it",
                                   entry.preparer_says.empty() ? "" : ": ", entry.preparer_says);
    return;
  }
  Pool pool;
  for (const auto& [name, session] : sessions_) {
    if (!session->retiring) pool.Add(*session);
  }
  const std::vector<bool> usable = pool.UsableBy(entry);
  const int64_t busy = std::ranges::count(usable, true);
  entry.waits_for =
      absl::StrCat("waiting for a worker to prepare it: the pool has ", usable.size(),
                   busy > 0 ? absl::StrCat("; ", busy, " busy preparing other jobs") : "",
                   pool.DescribeUnusable(entry, usable));
}

// The cause may pass, as a full disk does. But to ask again restarts a running job, so a worker
// that goes on refusing is asked ever more rarely.
void Coordinator::NoteRefusal(JobEntry& entry, const v1::WorkerId& worker,
                              std::string_view why) const {
  constexpr int kGrowth = 4;
  const Refusals::key_type key(worker.name(), worker.incarnation());
  entry.refusals[key] = absl::InvalidArgumentError(why);
  RefusalTerm& term = entry.refusal_terms[key];
  term.left = term.length = kGrowth * std::max(term.length, lease_.length);
}

void Coordinator::AddPrepareTask(JobEntry& entry) {
  const JobMachine& machine = entry.machine;
  TaskEntry task{.job = &entry, .worker = machine.status().preparer()};
  task.order.set_id(machine.status().prepare_task());
  v1::PrepareTask& prepare = *task.order.mutable_prepare();
  prepare.set_job_id(machine.job().id());
  *prepare.mutable_request() = machine.FullRequest();
  for (const JobEntry* other : active_) {
    if (other != &entry) prepare.add_busy_out_dirs(OutDirOf(other->machine.job()));
  }
  // Those that the job still waits for may yet start on that host too.
  int64_t on_host = std::max<int64_t>(prepare.request().min_workers() - std::ssize(sessions_), 0);
  if (const WorkerSession* preparer = FindSession(task.worker)) {
    for (const auto& [name, session] : sessions_) {
      if (session->info.host() == preparer->info.host()) ++on_host;
    }
  }
  prepare.set_workers_on_host(static_cast<int>(std::max<int64_t>(on_host, 1)));
  entry.preparer_says.clear();
  ListTask(std::move(task));
}

void Coordinator::EndPreparing(const TaskEntry& task, const absl::Status& status,
                               const v1::FinishTaskRequest* result) {
  JobEntry& entry = *task.job;
  const JobMachine& machine = entry.machine;
  const auto fail = [&](absl::StatusCode code, std::string_view reason) {
    mutex_.AssertHeld();
    Commit(entry, machine.Failure(code, reason));
  };
  if (result == nullptr) {
    Commit(entry, machine.PreparerLost(status.message()));
  } else if (!status.ok() && result->declined()) {
    NoteRefusal(entry, task.worker, absl::StrCat("declined: ", status.message()));
    if (ChooseWorker(Needs::Of(machine.job()), entry.refusals, /*to_prepare=*/false) != nullptr) {
      Commit(entry, machine.StopPreparing());
    } else {
      fail(absl::StatusCode::kInvalidArgument, status.message());
    }
  } else if (!status.ok()) {
    fail(status.code(), status.message());
  } else if (!result->has_prepared()) {
    fail(absl::StatusCode::kInternal, task.worker.name() + " prepared it, but sent no spec");
  } else {
    const WorkerSession* preparer = FindSession(task.worker);
    JobChange change =
        machine.Prepared(result->prepared(), preparer == nullptr ? "" : preparer->info.device());
    // The worker has followed the links.
    const absl::Status free =
        change.spec ? CheckOutputsAreFree(*change.spec, &entry) : absl::OkStatus();
    if (free.ok()) {
      Commit(entry, std::move(change));
    } else {
      fail(absl::StatusCode::kInvalidArgument, free.message());
    }
  }
}

}  // namespace zerod
