#include "server/commit_queue.h"

#include <unistd.h>

#include <cstdlib>
#include <variant>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/log_line.h"
#include "host/standard_streams.h"

namespace zerod {

CommitQueue::CommitQueue(JobStore& store, absl::Mutex& mutex)
    : store_(store), mutex_(mutex), writer_([this] { WriteGroups(); }) {}

CommitQueue::~CommitQueue() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  writer_.join();
}

CommitQueue::Group* CommitQueue::Newest() {
  if (!open_.writes.empty()) return &open_;
  return syncing_.writes.empty() ? nullptr : &syncing_;
}

void CommitQueue::Log(std::string_view line) {
  if (Group* const group = Newest()) {
    group->log += LogLine(line);
  } else {
    PrintWithoutWaiting(STDERR_FILENO, LogLine(line));
  }
}

void CommitQueue::Flush() {
  const auto answered = [this, last = latest_group()] {
    return groups_closed_ >= last && (unanswered_.empty() || *unanswered_.begin() > last);
  };
  mutex_.Await(absl::Condition(&answered));
}

bool CommitQueue::CloseGroup() {
  const absl::MutexLock lock(mutex_);
  const auto has_work = [this] { return !open_.writes.empty() || stopping_; };
  mutex_.Await(absl::Condition(&has_work));
  if (open_.writes.empty()) return false;
  std::swap(open_, syncing_);
  unanswered_.insert(++groups_closed_);
  return true;
}

void CommitQueue::WriteGroups() {
  while (CloseGroup()) {
    // After a failed write nothing more can be promised, not even that a job failed. Ending the
    // process tells every caller at once.
    if (const absl::Status status = store_.Write(syncing_.writes); !status.ok()) {
      PrintWithoutWaiting(STDERR_FILENO,
                          absl::StrCat("zerod-server: cannot write ", status.message(), "\n"));
      AwaitPrinted();
      std::_Exit(1);
    }
    Group durable;
    {
      const absl::MutexLock lock(mutex_);
      std::swap(durable, syncing_);
      // Under the lock, so that no line overtakes it.
      if (!durable.log.empty()) PrintWithoutWaiting(STDERR_FILENO, durable.log);
    }
    const auto on_sent = [this, group = groups_closed_](void*) {
      const absl::MutexLock lock(mutex_);
      unanswered_.erase(group);
    };
    outbox_.Post(std::move(durable.replies), std::shared_ptr<void>(nullptr, on_sent));
  }
}

std::vector<const JobChange*> CommitQueue::QueuedChanges(std::string_view job_id) const {
  std::vector<const JobChange*> changes;
  for (const Group* group : {&syncing_, &open_}) {
    for (const JobWrite& write : group->writes) {
      const auto* update = std::get_if<JobUpdate>(&write);
      if (update != nullptr && update->job_id == job_id) changes.push_back(&update->change);
    }
  }
  return changes;
}

// The store may have `syncing_` already. In both reads, to replay it then changes nothing.
absl::StatusOr<std::vector<v1::StepRecord>> CommitQueue::ReadSteps(std::string_view job_id,
                                                                   int64_t after_step,
                                                                   size_t limit) const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::StepRecord> steps,
                         store_.ReadSteps(job_id, after_step, limit));
  for (const JobChange* change : QueuedChanges(job_id)) {
    if (!change->step && !change->drops_later_steps()) continue;
    const int64_t step = change->status.step_state().step();
    const int64_t last_kept = change->step ? step - 1 : step;
    while (!steps.empty() && steps.back().decision().next().step() > last_kept) steps.pop_back();
    if (change->step && step > after_step && steps.size() < limit) steps.push_back(*change->step);
  }
  return steps;
}

absl::StatusOr<std::vector<v1::JobEvent>> CommitQueue::ReadEvents(std::string_view job_id,
                                                                  int64_t after_event,
                                                                  size_t limit) const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::JobEvent> events,
                         store_.ReadEvents(job_id, after_event, limit));
  for (const JobChange* change : QueuedChanges(job_id)) {
    for (const v1::JobEvent& event : change->events) {
      const int64_t last = events.empty() ? after_event : events.back().number();
      if (event.number() > last && events.size() < limit) events.push_back(event);
    }
  }
  return events;
}

}  // namespace zerod
