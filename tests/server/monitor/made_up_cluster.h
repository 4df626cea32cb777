// A cluster for the page and the metrics, which can have any history and any names.

#ifndef ZEROD_TESTS_SERVER_MONITOR_MADE_UP_CLUSTER_H_
#define ZEROD_TESTS_SERVER_MONITOR_MADE_UP_CLUSTER_H_

#include <algorithm>
#include <atomic>
#include <functional>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/monitor/cluster_view.h"

namespace zerod {

// Each job's history is the steps `first_step` to `last_step`, and a step's loss is its number.
struct MadeUpCluster : ClusterView {
  v1::Job& AddJob(v1::JobState state = v1::JOB_STATE_RUNNING) {
    v1::Job& job = jobs.emplace_back();
    job.set_sequence(std::ssize(jobs));
    job.set_id(absl::StrCat(jobs.size()));
    job.mutable_status()->set_state(state);
    job.mutable_status()->mutable_step_state()->set_step(last_step);
    job.mutable_status()->mutable_progress()->set_steps(last_step + 10);
    return job;
  }

  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) const override {
    v1::ListJobsResponse response;
    for (const v1::Job& job : jobs | std::views::reverse) {
      if (!request.page_token().empty() && job.sequence() > std::stoi(request.page_token()))
        continue;
      if (request.only_active() && job.status().state() == v1::JOB_STATE_SUCCEEDED) continue;
      if (response.jobs_size() == (request.page_size() == 0 ? 100 : request.page_size())) {
        response.set_next_page_token(job.id());
        break;
      }
      *response.add_jobs() = job;
    }
    return response;
  }

  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) const override {
    const auto found = std::ranges::find(jobs, request.job_id(), &v1::Job::id);
    if (found == jobs.end()) return absl::NotFoundError("there is no job " + request.job_id());
    v1::GetJobResponse response;
    *response.mutable_job() = *found;
    return response;
  }

  absl::StatusOr<v1::ListWorkersResponse> ListWorkers() const override { return pool; }

  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request) const override {
    return absl::StrCat("rank ", request.rank(), " of job ", request.job_id(), " from ",
                        request.offset());
  }

  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(const std::string&, int64_t after_step,
                                                        size_t limit) const override {
    std::vector<v1::StepRecord> records;
    for (int64_t step = std::max(after_step + 1, first_step);
         step <= last_step && records.size() < limit; ++step, ++steps_read) {
      v1::StepDecision& decision = *records.emplace_back().mutable_decision();
      decision.mutable_next()->set_step(step);
      decision.set_loss(step);
      decision.set_tokens(100);
      records.back().set_seconds(0.5);
      alter(step, decision);
    }
    return records;
  }

  absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(const std::string&, int64_t after_event,
                                                       size_t) const override {
    return std::vector(events.begin() + after_event, events.end());
  }

  std::vector<v1::Job> jobs;
  v1::ListWorkersResponse pool;
  std::vector<v1::JobEvent> events;
  int64_t first_step = 1;
  int64_t last_step = 3;
  std::function<void(int64_t, v1::StepDecision&)> alter = [](int64_t, v1::StepDecision&) {};
  mutable std::atomic<int64_t> steps_read = 0;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_SERVER_MONITOR_MADE_UP_CLUSTER_H_
