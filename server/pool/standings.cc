#include "server/pool/standings.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace zerod {
namespace {

constexpr int kTermGrowth = 4;
// In leases.
constexpr int kLongestTerm = 64;
constexpr int kRemembered = 256;

}  // namespace

// A job that fails everywhere must not keep workers from the others. So the faults of one job bar
// only that job, and a job that has had none there gets to try the worker first.
bool Standing::IsAsideFor(const std::string& job_id) const {
  return jobs.contains(job_id) ? age < term : jobs.size() > 1 && age < term / 2;
}

std::string Standing::DescribeAside() const {
  if (age >= term) return "";
  return absl::StrCat("for ", absl::FormatDuration(absl::Ceil(term - age, absl::Seconds(1))),
                      " after ", faults, " faults, the last: ", latest.cause);
}

const Standing& Standings::AddFault(const std::string& name, const v1::WorkerInfo& info,
                                    const std::string& job_id, const Culprit& culprit) {
  Standing& standing = standings_[name];
  standing.host = info.host();
  standing.device_name = info.device_name();
  standing.latest = culprit;
  standing.jobs.insert(job_id);
  standing.age = absl::ZeroDuration();
  if (++standing.faults > 1) {
    standing.term = std::clamp(kTermGrowth * standing.term, lease_.first_back_off(),
                               kLongestTerm * lease_.length);
  }
  return standing;
}

void Standings::BlameJob(const std::string& job_id) {
  for (auto& [name, standing] : standings_) {
    if (!standing.is_own_fault()) standing.jobs.erase(job_id);
  }
  std::erase_if(standings_, [](const auto& named) { return named.second.jobs.empty(); });
}

void Standings::OnJoin(const std::string& name, const v1::WorkerInfo& info,
                       absl::FunctionRef<bool(const std::string&)> is_connected) {
  if (info.host().empty() || standings_.contains(name)) return;
  const auto found = std::ranges::find_if(standings_, [&](const auto& named) {
    const Standing& standing = named.second;
    return standing.latest.worker_lost && standing.host == info.host() &&
           standing.device_name == info.device_name() && !is_connected(named.first);
  });
  if (found == standings_.end()) return;
  auto record = standings_.extract(found);
  record.key() = name;
  standings_.insert(std::move(record));
}

void Standings::Tick(absl::Duration listened) {
  for (auto& [name, standing] : standings_) standing.age += listened;
  std::erase_if(standings_, [this](const auto& named) {
    return named.second.age > kRemembered * lease_.length;
  });
}

const Standing& Standings::Of(const std::string& name) const {
  const auto found = standings_.find(name);
  return found == standings_.end() ? clean_ : found->second;
}

std::map<std::string_view, int> Standings::FaultyWorkersByHost() const {
  std::map<std::string_view, int> counts;
  for (const auto& [name, standing] : standings_) ++counts[standing.host];
  return counts;
}

}  // namespace zerod
