#include "client/local/job_runner.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/terminal/news_order.h"
#include "core/status_macros.h"
#include "rpc/convert.h"

namespace zerod {

JobRunner::JobRunner(const TrainOptions& options, const OutFolder& out,
                     v1::SubmitJobRequest request, JobReport& report, StopSignals& signals,
                     Console& console)
    : options_(options),
      out_(out),
      request_(std::move(request)),
      report_(report),
      signals_(signals),
      console_(console),
      progress_(console, request_.spec().steps()),
      trackers_(out.path(), [this](const std::string& line) { console_.Note(line); }),
      position_{.after_step = out.earlier().step()},
      handler_(signals, [this] {
        Interrupt(signals_.urgent() ? absl::CancelledError("") : absl::OkStatus());
      }) {
  status_.set_checkpoint_step(position_.after_step);
}

absl::StatusOr<v1::JobStatus> JobRunner::Run() {
  ZEROD_ASSIGN_OR_RETURN(
      const std::unique_ptr<LocalCluster> cluster,
      LocalCluster::Start({.store = out_.store(),
                           .logs = out_.logs(),
                           .workers = request_.spec().workers(),
                           .gpus = static_cast<int>(options_.gpus.gpus.size()),
                           .rank_program = options_.rank_program,
                           .registered = options_.registered.has_value(),
                           .runs_scripts = is_script() || UsesTransformers(request_.spec()),
                           .lease = options_.lease,
                           .on_note = [this](const std::string& note) { console_.Note(note); },
                           .on_deserted =
                               [this] {
                                 if (signals_.received() != 0) return;
                                 console_.Note("the job's workers have left");
                                 kill(getpid(), SIGTERM);
                               },
                           .on_failure = [this](const absl::Status& error) { Interrupt(error); }}));
  const absl::Cleanup hang_up = [this] {
    out_.WithdrawAccess();
    const absl::MutexLock lock(mutex_);
    client_.reset();
  };
  // Not the token itself, since this output often goes to a log that others read.
  ZEROD_ASSIGN_OR_RETURN(const std::string sign_in,
                         out_.GrantViewing(cluster->page_url(), cluster->viewer_token()));
  if (!options_.only_evaluates)
    progress_.Tell(
        absl::StrCat("Live page: ", cluster->page_url(), " - to sign in, open ", sign_in));
  while (true) {
    // The cluster replaces a coordinator that is lost, or says that it cannot.
    ZEROD_ASSIGN_OR_RETURN(
        const std::shared_ptr<Client> client,
        Client::Connect(cluster->endpoint(), {.patience = absl::InfiniteDuration(),
                                              .watch_patience = absl::InfiniteDuration()}));
    {
      const absl::MutexLock lock(mutex_);
      ZEROD_RETURN_IF_ERROR(error_);
      client_ = client;
    }
    absl::Status status = Attend(*client, *cluster);
    if (status.ok() || Stopped()) return status_;
    if (!absl::IsCancelled(status)) return status;
  }
}

absl::Status JobRunner::CompleteReport(const absl::StatusOr<v1::JobStatus>& end) {
  // A watch that broke may have missed steps too.
  const bool behind = !end.ok() || report_is_behind_ || !report_.IsIntact();
  absl::Status caught_up = behind ? report_.CatchUp(out_.store()) : report_.WriteWaitingLine();
  trackers_.StartIfWanted();
  trackers_.Finish();
  if (!end.ok() || end->state() != v1::JOB_STATE_SUCCEEDED) {
    UploadReport(out_.stored()).IgnoreError();  // This host keeps them for the next run.
    return absl::OkStatus();
  }
  ZEROD_RETURN_IF_ERROR(caught_up);
  ZEROD_RETURN_IF_ERROR(report_.WriteSummary(*end));
  return UploadReport(out_.stored());
}

// Returns OK when the job has ended.
absl::Status JobRunner::Attend(Client& client, LocalCluster& cluster) {
  if (position_.job_id.empty()) {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, client.Submit(request_));
    position_.job_id = job.id();
    ZEROD_RETURN_IF_ERROR(out_.GrantAccess(cluster.endpoint(), job.id()));
  }
  if (signals_.received() != 0 && is_script()) {
    const absl::Status cancelled = client.Cancel(position_.job_id).status();
    if (!absl::IsFailedPrecondition(cancelled)) ZEROD_RETURN_IF_ERROR(cancelled);
  } else if (signals_.received() != 0 && !pausing_) {
    const absl::StatusOr<v1::JobStatus> paused = client.Pause(position_.job_id);
    if (!absl::IsFailedPrecondition(paused.status())) ZEROD_RETURN_IF_ERROR(paused.status());
    pausing_ = true;
    if (paused.ok() && paused->state() == v1::JOB_STATE_RUNNING) {
      console_.Line("Stopping after this step, with a checkpoint. Ctrl-C now stops at once.");
    }
  }
  return client
      .Watch(position_,
             [&](const v1::WatchJobResponse& news) { return Take(news, client, cluster); })
      .status();
}

// If the job rolls back meanwhile, the report does too when that event is taken.
absl::StatusOr<std::vector<v1::StepRecord>> JobRunner::ReadSteps(Client& client,
                                                                 int64_t after_step) const {
  std::optional<std::vector<v1::StepRecord>> steps;
  const auto take = [&](const v1::WatchJobResponse& news) {
    if (news.steps().empty() && !news.has_status()) return absl::OkStatus();
    steps.emplace();
    for (const v1::StepRecord& record : news.steps()) {
      if (record.decision().next().step() > after_step) steps->push_back(record);
    }
    return absl::CancelledError("");
  };
  absl::Status end =
      client.Watch({position_.job_id, after_step, position_.after_event}, take).status();
  if (steps) return *std::move(steps);
  return end;
}

void JobRunner::Report(const v1::WatchJobResponse& news, Client& client) {
  for (const v1::JobEvent& event : news.events()) {
    if (event.kind() == v1::JOB_EVENT_KIND_WENT_BACK && !report_is_behind_) {
      CheckReport(report_.RollBack(event.step()));
      early_evaluations_.clear();
    } else if (event.kind() == v1::JOB_EVENT_KIND_EVALUATED && !report_is_behind_) {
      if (event.step() > report_.steps()) early_evaluations_[event.step()] = event.value();
      CheckReport(report_.AddEvaluation(event.step(), event.value()));
    }
  }
  const auto history = [&](int64_t after_step) { return ReadSteps(client, after_step); };
  for (v1::StepRecord record : news.steps()) {
    const int64_t step = record.decision().next().step();
    if (const auto early = early_evaluations_.extract(step)) record.set_eval_loss(early.mapped());
    if (!report_is_behind_) CheckReport(report_.Mend(step - 1, history));
    if (!report_is_behind_) CheckReport(report_.Add(record));
  }
  if (std::ranges::count(news.events(), v1::JOB_EVENT_KIND_SAVED, &v1::JobEvent::kind) > 0)
    UploadReport(out_.stored()).IgnoreError();  // The next save tries again.
  trackers_.StartIfWanted();
}

absl::Status JobRunner::Take(const v1::WatchJobResponse& news, Client& client,
                             LocalCluster& cluster) {
  position_.Advance(news);
  Report(news, client);
  const auto show_event = [this](const v1::JobEvent& event) {
    if (event.kind() == v1::JOB_EVENT_KIND_PAUSED && !pausing_) {
      console_.Line(absl::StrCat("Paused after step ", event.step(), ". `zerod resume ",
                                 position_.job_id, "` goes on, and Ctrl-C ends this command."));
    }
    if (!options_.only_evaluates || event.kind() != v1::JOB_EVENT_KIND_EVALUATED)
      progress_.Add(event);
  };
  InOrderOfTime(news, show_event, [this](const v1::StepRecord& record) { progress_.Add(record); });
  if (!news.has_status()) return absl::OkStatus();
  status_ = news.status();
  cluster.Follow(status_);
  return Stopped() ? absl::CancelledError("") : absl::OkStatus();
}

// A job that somebody else has paused may be resumed, so its processes stay.
bool JobRunner::Stopped() const { return pausing_ && status_.state() == v1::JOB_STATE_PAUSED; }

// A save that fills the disk for a moment must not end the job this way either.
void JobRunner::CheckReport(const absl::Status& status) {
  if (status.ok()) return;
  report_is_behind_ = true;
  console_.Note(
      absl::StrCat("warning: ", status.message(), ". It is completed when the job ends."));
}

void JobRunner::Interrupt(const absl::Status& error) {
  const absl::MutexLock lock(mutex_);
  error_.Update(error);
  if (client_) client_->Interrupt();
}

}  // namespace zerod
