#include "server/pool/placement.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "rpc/convert.h"
#include "server/jobs/scheduler.h"

namespace zerod {
namespace {

// A job that names no minimum gives up a worker only if that is surely broken.
int FewestWorkers(const JobMachine& machine, bool surely_broken) {
  if (!machine.prepared()) return 1;
  const Claim claim = machine.ClaimOnPool(0);
  return claim.elastic || surely_broken ? claim.min_workers : claim.max_workers;
}

// The workers that are to stay. Most are alike, so a job's needs are held against one of each kind.
class Candidates {
 public:
  explicit Candidates(const WorkerPool& pool) {
    const std::map<std::string_view, int> faulty_hosts = pool.standings().FaultyWorkersByHost();
    absl::flat_hash_map<std::string_view, size_t> kind_numbers;
    for (const auto& [name, session] : pool.sessions()) {
      if (session->retiring()) continue;
      sessions_.push_back(session.get());
      const auto [found, is_new] = kind_numbers.emplace(session->offer(), samples_.size());
      if (is_new) samples_.push_back(&session->info());
      kinds_.push_back(found->second);
      standings_.push_back(&pool.standings().Of(name));
      doubts_.push_back(2 * standings_.back()->faults +
                        (faulty_hosts.contains(session->info().host()) ? 1 : 0));
    }
  }

  const WorkerSession& operator[](size_t worker) const { return *sessions_[worker]; }

  // By a worker's own faults, and then by whether its host has had any.
  std::span<const int> doubts() const { return doubts_; }

  // Those that have what the job needs, and pass the test.
  std::vector<bool> Fitting(const JobEntry& entry,
                            absl::FunctionRef<bool(const WorkerSession&)> test) const {
    const Needs needs = Needs::Of(entry.machine.job());
    std::vector<bool> by_kind(samples_.size());
    for (size_t i = 0; i < by_kind.size(); ++i) by_kind[i] = needs.Lack(*samples_[i]).empty();
    std::vector<bool> fitting(sessions_.size());
    for (size_t i = 0; i < fitting.size(); ++i)
      fitting[i] = by_kind[kinds_[i]] && test(*sessions_[i]);
    return fitting;
  }

  // Of those that are set aside, only as many as the job cannot do without.
  std::vector<bool> UsableBy(const JobEntry& entry) const {
    std::vector<bool> usable = Fitting(entry, [&](const WorkerSession& worker) {
      return entry.refusals.Find(worker.id()) == nullptr;
    });
    std::vector<size_t> aside;
    for (size_t i = 0; i < usable.size(); ++i) {
      if (usable[i] && standings_[i]->IsAsideFor(entry.id())) aside.push_back(i);
    }
    std::ranges::stable_sort(aside, {}, [this](size_t worker) { return doubts_[worker]; });
    int64_t count = std::ranges::count(usable, true) - std::ssize(aside);
    for (const size_t worker : aside) {
      usable[worker] = count < FewestWorkers(entry.machine, standings_[worker]->is_own_fault());
      if (usable[worker]) ++count;
    }
    return usable;
  }

  // A clause on the workers that are not `usable`, if there are any.
  std::string DescribeUnusable(const JobEntry& entry, const std::vector<bool>& usable) const {
    const size_t first = std::ranges::find(usable, false) - usable.begin();
    if (first == usable.size()) return "";
    const WorkerSession& worker = *sessions_[first];
    const std::string* refusal = entry.refusals.Find(worker.id());
    std::string why =
        refusal != nullptr ? *refusal : Needs::Of(entry.machine.job()).Lack(worker.info());
    if (why.empty()) why = "is set aside " + standings_[first]->DescribeAside();
    return absl::StrCat("; ", std::ranges::count(usable, false),
                        " cannot run it: ", worker.id().name(), " ", why);
  }

 private:
  std::vector<const WorkerSession*> sessions_;
  std::vector<size_t> kinds_;
  std::vector<const v1::WorkerInfo*> samples_;
  std::vector<const Standing*> standings_;
  std::vector<int> doubts_;
};

std::string DescribeWait(const Claim& claim, const Share& share,
                         const std::vector<JobEntry*>& claimants) {
  constexpr size_t kMostNamed = 5;
  const bool too_few = share.free < claim.min_workers;
  std::string text =
      absl::StrCat("waiting for workers: it ", too_few ? "needs " : "wants ",
                   too_few ? claim.min_workers : std::min(claim.had, claim.max_workers),
                   ", and the pool has ", share.free, " free");
  if (share.blockers.empty()) return text;
  std::vector<std::string> ids;
  for (size_t i = 0; i < std::min(share.blockers.size(), kMostNamed); ++i) {
    ids.push_back(claimants[share.blockers[i]]->id());
  }
  return absl::StrCat(text, "; ", share.usable - share.free, " taken by ",
                      ids.size() == 1 ? "job " : "jobs ", absl::StrJoin(ids, ", "),
                      share.blockers.size() > kMostNamed ? " and others" : "");
}

// For a generation on `members`. `busy` has them, and the workers of the other running jobs. A job
// may have been prepared before any of those joined.
int ThreadsFor(const v1::JobSpec& spec, std::span<const v1::WorkerInfo* const> members,
               std::span<const v1::WorkerInfo* const> busy) {
  const std::optional<int> most = FromProto(spec).value().most_threads;  // CheckSpec() read it.
  if (!most) return spec.threads();
  int threads = *most;
  std::map<std::string_view, int> on_host;
  for (const v1::WorkerInfo* worker : busy) ++on_host[worker->host()];
  for (const v1::WorkerInfo* member : members) {
    threads = std::min(threads, member->threads() / on_host.at(member->host()));
  }
  return std::max(threads, 1);
}

JobChange StartOn(const JobMachine& machine, std::vector<int> chosen, const Candidates& candidates,
                  const WorkerPool& pool) {
  // NCCL's NVLS all-gather may misorder its chunks unless ranks are in the order of their GPUs:
  // https://github.com/NVIDIA/nccl/issues/1906. The lengths put cuda:2 before cuda:10.
  std::ranges::stable_sort(chosen, {}, [&](int worker) {
    const v1::WorkerInfo& info = candidates[worker].info();
    return std::tuple(info.host().size(), std::string_view(info.host()), info.gpu_number(),
                      info.device_name().size(), std::string_view(info.device_name()));
  });
  std::vector<v1::WorkerId> workers;
  std::vector<std::string> hosts;
  std::vector<const v1::WorkerInfo*> members;
  for (const int worker : chosen) {
    workers.push_back(candidates[worker].id());
    hosts.push_back(candidates[worker].info().host());
    members.push_back(&candidates[worker].info());
  }
  std::vector<const v1::WorkerInfo*> busy = members;
  for (const auto& [name, session] : pool.sessions()) {
    if (pool.MemberNamed(name)) busy.push_back(&session->info());
  }
  JobChange change = machine.Start(workers, hosts);
  const v1::JobSpec& spec = machine.job().spec();
  if (const int threads = ThreadsFor(spec, members, busy); threads != spec.threads()) {
    change.spec.emplace(spec).set_threads(threads);
  }
  return change;
}

}  // namespace

bool PlaceJobs(Lineup& lineup, const WorkerPool& pool,
               absl::FunctionRef<void(JobEntry&, JobChange)> start) {
  std::vector<JobEntry*> claimants;
  absl::flat_hash_map<const JobEntry*, int> numbers;
  for (JobEntry* entry : lineup.Front()) {
    const JobMachine& machine = entry->machine;
    if (!machine.prepared() || machine.status().state() == v1::JOB_STATE_PAUSED) continue;
    numbers[entry] = static_cast<int>(claimants.size());
    claimants.push_back(entry);
  }
  if (claimants.empty()) return false;
  const Candidates candidates(pool);
  std::vector<int> holders;
  std::vector<int> retiring(claimants.size());
  for (const auto& [name, session] : pool.sessions()) {
    const std::optional<WorkerPool::Member> member = pool.MemberNamed(name);
    const int holder = member ? numbers.at(member->job) : kNoJob;
    if (!session->retiring()) {
      holders.push_back(holder);
    } else if (member) {
      ++retiring[holder];
    }
  }
  std::vector<Claim> claims;
  claims.reserve(claimants.size());
  std::map<std::string_view, int> owners;
  for (size_t job = 0; job < claimants.size(); ++job) {
    const JobEntry& entry = *claimants[job];
    Claim& claim = claims.emplace_back(entry.machine.ClaimOnPool(retiring[job]));
    claim.owner = owners.emplace(entry.owner(), owners.size()).first->second;
    claim.usage = lineup.UsageOf(entry.owner());
    claim.overdue = entry.next_for > Lineup::kLongestWait;
    claim.usable = candidates.UsableBy(entry);
  }

  const std::vector<Share> shares = Allot(claims, holders, candidates.doubts());
  bool started = false;
  for (size_t job = 0; job < claimants.size(); ++job) {
    JobEntry& entry = *claimants[job];
    const Share& share = shares[job];
    const JobEntry* urgent = share.yields_to == kNoJob ? nullptr : claimants[share.yields_to];
    entry.is_owners_next = share.is_owners_next;
    entry.machine.SetPool({.free = static_cast<int>(share.workers.size()),
                           .retiring_members = retiring[job],
                           .surplus = share.surplus,
                           .yields_to = urgent != nullptr ? urgent->id() : "",
                           .yields_to_owner = urgent != nullptr ? urgent->owner() : ""});
    if (const int count = entry.machine.WorkersToStart(); count > 0) {
      const auto first = share.workers.begin();
      start(entry, StartOn(entry.machine, {first, first + count}, candidates, pool));
      started = true;
    } else if (!entry.machine.running()) {
      entry.waits_for = DescribeWait(claims[job], share, claimants) +
                        candidates.DescribeUnusable(entry, claims[job].usable);
    }
  }
  return started;
}

std::string ObstacleTo(const v1::Job& job, const WorkerPool& pool) {
  const Needs needs = Needs::WithFlags(job);
  const auto fits = [&](const auto& kind) { return needs.Lack(kind.second.info).empty(); };
  if (pool.sessions().empty() || std::ranges::any_of(pool.kinds(), fits)) return "";
  const auto& [name, worker] = *pool.sessions().begin();
  return absl::StrCat("no connected worker can run it: ", name, " ", needs.Lack(worker->info()));
}

const WorkerSession* ChoosePreparer(const JobEntry& entry, const WorkerPool& pool) {
  const WorkerSession* best =
      pool.Choose(Needs::Of(entry.machine.job()), entry.refusals, /*to_prepare=*/true);
  if (best == nullptr) return nullptr;
  const Standing& standing = pool.standings().Of(best->id().name());
  return standing.IsAsideFor(entry.id()) && IsWorkersFault(entry, pool, standing) ? nullptr : best;
}

bool IsWorkersFault(const JobEntry& entry, const WorkerPool& pool, const Standing& standing) {
  const std::map<std::string_view, int> faulty_hosts = pool.standings().FaultyWorkersByHost();
  const bool points_to_worker = standing.faults > 1 || !standing.latest.joined;
  const bool points_to_host = faulty_hosts.at(standing.host) > 1;
  const std::vector<bool> better = Candidates(pool).Fitting(entry, [&](const WorkerSession& other) {
    if (entry.refusals.Find(other.id()) != nullptr) return false;
    return points_to_worker ? pool.standings().Of(other.id().name()).faults < standing.faults
                            : points_to_host && !faulty_hosts.contains(other.info().host());
  });
  return std::ranges::count(better, true) >= FewestWorkers(entry.machine, standing.is_own_fault());
}

bool CanRunElsewhere(const JobEntry& entry, const WorkerPool& pool) {
  const std::vector<bool> others = Candidates(pool).Fitting(entry, [&](const WorkerSession& other) {
    return !entry.hosts_without_files.contains(other.info().host());
  });
  return std::ranges::count(others, true) >= FewestWorkers(entry.machine, /*surely_broken=*/true);
}

std::string DescribeWaitForPreparer(const JobEntry& entry, const WorkerPool& pool) {
  const Candidates candidates(pool);
  const std::vector<bool> usable = candidates.UsableBy(entry);
  const int64_t busy = std::ranges::count(usable, true);
  return absl::StrCat("waiting for a worker to prepare it: the pool has ", usable.size(),
                      busy > 0 ? absl::StrCat("; ", busy, " busy preparing other jobs") : "",
                      candidates.DescribeUnusable(entry, usable));
}

}  // namespace zerod
