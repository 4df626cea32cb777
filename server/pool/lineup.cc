#include "server/pool/lineup.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/jobs/needs.h"

namespace zerod {
namespace {

// More than one, so that a job that shrinks for several does so once.
constexpr size_t kFront = 8;

}  // namespace

std::string Lineup::LineOf(const JobEntry& entry) const {
  const JobMachine& machine = entry.machine;
  const v1::JobStatus& status = machine.status();
  if (machine.ended()) return "";
  if (machine.running() || machine.recovering() || status.has_preparer() || status.has_replica() ||
      !entry.refusals.empty()) {
    return entry.id();
  }
  if (!machine.queued()) return "paused";
  const Needs needs = Needs::Of(machine.job());
  std::string line = absl::StrCat(machine.prepared() ? "prepared " : "new ", status.priority(), " ",
                                  status.min_workers(), " ", status.wanted_workers(), " ");
  for (const auto& [offer, kind] : pool_.kinds()) line += needs.Lack(kind.info).empty() ? '+' : '-';
  return absl::StrCat(line, " ", entry.owner());
}

void Lineup::Update(JobEntry& entry) {
  const std::string before = std::exchange(entry.line, LineOf(entry));
  if (before == entry.line) return;
  if (const auto old = lines_.find(before); old != lines_.end()) {
    old->second.erase(entry.sequence());
    if (old->second.empty()) lines_.erase(old);
  }
  if (entry.line.empty()) return;
  JobsBySequence& line = lines_[entry.line];
  line[entry.sequence()] = &entry;
  // Nothing keeps these true behind the front.
  if (line.size() > kFront) std::next(line.begin(), kFront)->second->waits_for.clear();
}

std::vector<JobEntry*> Lineup::Front() {
  if (std::exchange(kinds_version_, pool_.kinds_version()) != pool_.kinds_version()) {
    for (const auto& [key, line] : std::exchange(lines_, {})) {
      for (JobEntry* entry : std::views::values(line)) {
        entry->line.clear();
        Update(*entry);
      }
    }
  }
  std::vector<JobEntry*> front;
  for (const auto& [key, line] : lines_)
    std::ranges::copy(line | std::views::values | std::views::take(kFront),
                      std::back_inserter(front));
  std::ranges::sort(front, {}, &JobEntry::sequence);
  return front;
}

double Lineup::UsageOf(const std::string& owner) const {
  const auto found = usage_.find(owner);
  return found == usage_.end() ? 0 : found->second;
}

void Lineup::Tick(absl::Duration listened) {
  const double weight = -std::expm1(-absl::FDivDuration(listened, absl::Hours(24)));
  for (auto& [owner, usage] : usage_) usage *= 1 - weight;
  for (JobEntry* entry : Front()) {
    if (entry->machine.running())
      usage_[entry->owner()] += weight * entry->machine.status().members_size();
    if (entry->is_owners_next) entry->next_for += listened;
  }
}

}  // namespace zerod
