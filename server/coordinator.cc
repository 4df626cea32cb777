#include "server/coordinator.h"

#include "core/status_macros.h"

namespace zerod {

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(std::unique_ptr<JobStore> store,
                                                                 const ClusterOptions& options) {
  std::unique_ptr<Coordinator> coordinator(new Coordinator(std::move(store), options));
  const absl::MutexLock lock(coordinator->mutex_);
  ZEROD_RETURN_IF_ERROR(coordinator->cluster_.Restore());
  coordinator->commits_.Flush();
  return coordinator;
}

Coordinator::Coordinator(std::unique_ptr<JobStore> store, const ClusterOptions& options)
    : store_(std::move(store)), commits_(*store_, mutex_), cluster_(commits_, options) {}

absl::Status Coordinator::CheckViewer(const Principal& caller) {
  const absl::MutexLock lock(mutex_);
  return Admit(cluster_, {caller, Need::kViewer}, v1::ListJobsRequest());
}

void Coordinator::Log(std::string_view line) {
  const absl::MutexLock lock(mutex_);
  commits_.Log(line);
}

void Coordinator::Flush() {
  const absl::MutexLock lock(mutex_);
  commits_.Flush();
}

void Coordinator::Tick() {
  const absl::MutexLock lock(mutex_);
  cluster_.Tick();
  // While the disk stalls, nobody gets an answer, and so nobody sends the next heartbeat. Waiting
  // makes the next check late, and Lease::Listened() does not count that time as silence.
  commits_.Flush();
}

}  // namespace zerod
