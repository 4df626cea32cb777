// The calls by which people submit, watch and steer jobs, and see the workers.

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/handlers.h"
#include "server/jobs/input_check.h"
#include "server/jobs/job_view.h"
#include "server/pool/placement.h"

namespace zerod::handlers {
namespace {

template <typename Response>
Response WithJob(Cluster& cluster, const JobEntry& entry) {
  Response response;
  *response.mutable_job() = entry.machine.job();
  response.mutable_job()->clear_replica_key();
  *response.mutable_job()->mutable_status() = StatusOf(entry, cluster.pool().free_workers());
  return response;
}

// `action` is for the timeline, if the request has no event of its own yet.
template <typename Response>
absl::StatusOr<Response> Steer(
    Cluster& cluster, const std::string& job_id, std::string_view action,
    const std::function<absl::StatusOr<JobMachine::Outcome>(const JobMachine&)>& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.FindJob(job_id));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome, request(entry->machine));
  if (outcome) {
    cluster.CommitFor(cluster.caller().name, *entry, *std::move(outcome), action);
    cluster.Schedule();
  }
  Response response;
  *response.mutable_status() = StatusOf(*entry, cluster.pool().free_workers());
  return response;
}

}  // namespace

absl::StatusOr<v1::SubmitJobResponse> SubmitJob(Cluster& cluster,
                                                const v1::SubmitJobRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, cluster.Submit(request));
  auto response = WithJob<v1::SubmitJobResponse>(cluster, *entry);
  if (entry->machine.queued())
    response.mutable_job()->mutable_status()->set_obstacle(
        ObstacleTo(entry->machine.job(), cluster.pool()));
  return response;
}

absl::StatusOr<v1::GetJobResponse> GetJob(Cluster& cluster, const v1::GetJobRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, cluster.FindJob(request.job_id()));
  return WithJob<v1::GetJobResponse>(cluster, *entry);
}

absl::StatusOr<v1::ListJobsResponse> ListJobs(Cluster& cluster,
                                              const v1::ListJobsRequest& request) {
  constexpr int kUsualPage = 100;
  constexpr int kLargestPage = 1000;
  if (request.page_size() < 0) return absl::InvalidArgumentError("page_size is negative");
  const int size =
      request.page_size() == 0 ? kUsualPage : std::min(request.page_size(), kLargestPage);
  if (!v1::JobState_IsValid(request.state()))
    return absl::InvalidArgumentError("state has an unknown value");
  ZEROD_RETURN_IF_ERROR(CheckName("owner", request.owner()));
  // A token is the sequence of its page's first job.
  const int64_t last = cluster.jobs().last_sequence();
  int64_t newest = last;
  if (!request.page_token().empty() &&
      (!absl::SimpleAtoi(request.page_token(), &newest) || newest < 0 || newest > last)) {
    return absl::InvalidArgumentError("page_token is not one that ListJobs has returned");
  }
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs,
                         cluster.jobs().List({request.owner(), request.state()},
                                             request.only_active(), newest, size + 1));
  v1::ListJobsResponse response;
  for (v1::Job& job : jobs) {
    if (response.jobs_size() < size) {
      *response.add_jobs() = std::move(job);
    } else {
      response.set_next_page_token(absl::StrCat(job.sequence()));
    }
  }
  return response;
}

absl::StatusOr<v1::ListCheckpointsResponse> ListCheckpoints(
    Cluster& cluster, const v1::ListCheckpointsRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, cluster.FindJob(request.job_id()));
  v1::ListCheckpointsResponse response;
  *response.mutable_checkpoints() = entry->machine.job().checkpoints().kept();
  return response;
}

absl::StatusOr<v1::SaveJobResponse> SaveJob(Cluster& cluster, const v1::SaveJobRequest& request) {
  return Steer<v1::SaveJobResponse>(cluster, request.job_id(), "Asked for a checkpoint",
                                    &JobMachine::Save);
}

absl::StatusOr<v1::ResizeJobResponse> ResizeJob(Cluster& cluster,
                                                const v1::ResizeJobRequest& request) {
  return Steer<v1::ResizeJobResponse>(
      cluster, request.job_id(), "", [&](const JobMachine& machine) {
        return machine.Resize(request.workers(), request.min_workers());
      });
}

absl::StatusOr<v1::PauseJobResponse> PauseJob(Cluster& cluster,
                                              const v1::PauseJobRequest& request) {
  return Steer<v1::PauseJobResponse>(cluster, request.job_id(), "Asked to pause",
                                     &JobMachine::Pause);
}

absl::StatusOr<v1::ResumeJobResponse> ResumeJob(Cluster& cluster,
                                                const v1::ResumeJobRequest& request) {
  return Steer<v1::ResumeJobResponse>(cluster, request.job_id(), "Withdrew the pause",
                                      &JobMachine::Resume);
}

absl::StatusOr<v1::CancelJobResponse> CancelJob(Cluster& cluster,
                                                const v1::CancelJobRequest& request) {
  return Steer<v1::CancelJobResponse>(cluster, request.job_id(), "", &JobMachine::Cancel);
}

absl::StatusOr<v1::SetLearningRateResponse> SetLearningRate(
    Cluster& cluster, const v1::SetLearningRateRequest& request) {
  if (!request.has_lr() && !request.follow_schedule()) {
    return absl::InvalidArgumentError("give lr, or follow_schedule");
  }
  ZEROD_ASSIGN_OR_RETURN(v1::SetLearningRateResponse response,
                         Steer<v1::SetLearningRateResponse>(
                             cluster, request.job_id(), "", [&](const JobMachine& machine) {
                               return machine.SetLearningRate(request.has_lr()
                                                                  ? LrJournal::Value(request.lr())
                                                                  : std::nullopt);
                             }));
  response.set_step(response.status().step_state().step() + 1);
  return response;
}

absl::StatusOr<Stream<v1::WatchJobResponse>> WatchJob(Cluster& cluster,
                                                      const v1::WatchJobRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const found, cluster.FindJob(request.job_id()));
  const std::shared_ptr<JobEntry> entry = cluster.jobs().Share(*found);
  // A step that is ahead of the job may be one that a later event has voided: Poll() finds out.
  const int64_t events = entry->machine.status().events();
  if (request.after_step() < 0 || request.after_event() < 0 || request.after_event() > events) {
    return absl::OutOfRangeError(absl::StrCat("after_step is ", request.after_step(),
                                              " and after_event is ", request.after_event(),
                                              ", but the job has ", events, " events"));
  }
  const auto watch = std::make_shared<Watch>(*entry, cluster.history(), request);
  const auto next = [&cluster, entry, watch](Reply<v1::WatchJobResponse> reply) {
    entry->watchers.Add([&cluster, watch, reply = std::move(reply)] {
      auto message = watch->Poll(cluster.pool().free_workers());
      if (!message) return false;
      reply(*std::move(message));
      return true;
    });
  };
  const auto close = [entry, watch] {
    watch->Close();
    entry->watchers.Wake();
  };
  return Stream<v1::WatchJobResponse>{next, close};
}

absl::StatusOr<v1::ListWorkersResponse> ListWorkers(Cluster& cluster,
                                                    const v1::ListWorkersRequest& /*request*/) {
  v1::ListWorkersResponse response;
  for (const auto& [name, session] : cluster.pool().sessions()) {
    v1::Worker& worker = *response.add_workers();
    *worker.mutable_id() = session->id();
    *worker.mutable_info() = session->info();
    worker.set_join_time(session->join_time());
    worker.set_draining(session->retiring());
    worker.set_tasks(static_cast<int>(session->tasks().size()));
    worker.set_set_aside(cluster.pool().standings().Of(name).DescribeAside());
    if (const auto member = cluster.pool().MemberOf(*session)) {
      worker.set_job_id(member->job->id());
      *worker.mutable_rank() = RankStatusOf(member->job->machine, member->rank);
    }
  }
  return response;
}

}  // namespace zerod::handlers
