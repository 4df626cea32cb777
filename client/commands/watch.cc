// zerod watch, wait and logs.

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "client/terminal/job_view.h"
#include "client/terminal/news_order.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"
#include "rpc/job_status.h"

namespace zerod {
namespace {

struct WatchOptions : RemoteOptions {
  bool history = false;
};

struct WaitOptions : RemoteOptions {
  std::optional<int64_t> step;
  std::optional<double> timeout;
};

struct LogsOptions : RemoteOptions {
  std::string worker;
  std::optional<int> rank;
  std::optional<int64_t> bytes;
  bool follow = false;
};

// For the exit status.
absl::Status Verdict(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  if (status.state() == v1::JOB_STATE_CANCELLED) {
    return absl::AbortedError(absl::StrCat("job ", job.id(), " was cancelled"));
  }
  if (status.state() != v1::JOB_STATE_FAILED) return absl::OkStatus();
  const bool users = absl::StatusCode{status.error_code()} == absl::StatusCode::kInvalidArgument;
  return {users ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kAborted,
          absl::StrCat("job ", job.id(), " failed: ", status.reason())};
}

std::string Situation(const v1::JobStatus& status) {
  return absl::StrCat(StateWord(status.state()), status.reason().empty() ? "" : ": ",
                      status.reason());
}

std::string StepLine(const v1::StepRecord& record) {
  const v1::StepDecision& decision = record.decision();
  const double throughput =
      static_cast<double>(decision.tokens()) / std::max(record.seconds(), 1e-6);
  return absl::StrFormat("step %d  loss %.4f  lr %.4g  norm %.4g  scale %.10g  %s tokens/s%s",
                         decision.next().step(), decision.loss(), decision.lr(),
                         decision.grad_norm(), decision.loss_scale(),
                         ShortCount(std::llround(throughput)),
                         decision.action() == v1::STEP_ACTION_APPLY ? "" : "  skipped");
}

// On a terminal, events scroll past above a status that stays current. Elsewhere each step has a
// line, and the status comes when the situation changes, and now and then.
class Viewer {
 public:
  Viewer(const WatchOptions& options, const Session& session, v1::Job job)
      : options_(options), session_(session), job_(std::move(job)) {}

  const v1::Job& job() const { return job_; }

  void Take(const v1::WatchJobResponse& news) {
    const auto show = [this](const auto& item) { Show(item); };
    InOrderOfTime(news, show, show);
    if (!news.has_status()) return;
    *job_.mutable_status() = news.status();
    ShowStatus();
  }

 private:
  void Show(const v1::JobEvent& event) const {
    if (options_.json) {
      session_.Print({{"event", EventJson(event)}});
    } else if (Phrase text = DescribeEvent(event); !text.text.empty()) {
      if (!event.user().empty()) absl::StrAppend(&text.text, " (", event.user(), ")");
      const absl::Time time = absl::UnixEpoch() + absl::Seconds(event.time());
      const Phrase when{absl::FormatTime("%H:%M:%S  ", time, absl::LocalTimeZone()), Style::kDim};
      for (const std::string_view line : absl::StrSplit(text.text, '\n')) {
        session_.console.Lines({Row{when, Phrase{std::string(line), text.style}}});
      }
    }
  }

  void Show(const v1::StepRecord& record) const {
    if (options_.json) {
      session_.Print({{"step", StepJson(record)}});
    } else if (!session_.console.is_terminal()) {
      session_.console.Line(StepLine(record));
    }
  }

  void ShowStatus() {
    constexpr absl::Duration kNowAndThen = absl::Seconds(30);
    Console& console = session_.console;
    const v1::JobStatus& status = job_.status();
    if (options_.json) return session_.Print({{"status", JobJson(job_)}});
    if (console.is_terminal() && !HasEnded(status.state())) {
      return console.Status(JobPage(job_), Console::kAtOnce);
    }
    const std::string situation = Situation(status) + status.straggler();
    if (std::exchange(situation_, situation) == situation && absl::Now() - shown_ < kNowAndThen) {
      return;
    }
    shown_ = absl::Now();
    console.Lines(JobPage(job_));
    if (!HasEnded(status.state())) console.Line("");
  }

  const WatchOptions& options_;
  const Session& session_;
  v1::Job job_;
  std::string situation_;
  absl::Time shown_;
};

absl::Status Watch(const WatchOptions& options, const Session& session) {
  ZEROD_ASSIGN_OR_RETURN(const v1::Job job, session.client.Get(options.job_id));
  Client::Place position = Client::Place::Now(job.id(), job.status());
  // Until its first step, all that a job has to say is recent: its plan and its warnings.
  if (options.history || job.status().step_state().step() == 0) position.after_event = 0;
  if (options.history) position.after_step = 0;
  Viewer viewer(options, session, job);
  const auto take = [&](const v1::WatchJobResponse& news) {
    viewer.Take(news);
    return session.console.reader_left();
  };
  ZEROD_RETURN_IF_ERROR(WatchUntil(session.client, position, take).status());
  return Verdict(viewer.job());
}

absl::Status Wait(const WaitOptions& options, const Session& session) {
  absl::Notification returned;
  absl::Notification late;
  std::thread timer([&] {
    if (!options.timeout) return;
    if (returned.WaitForNotificationWithTimeout(absl::Seconds(*options.timeout))) return;
    late.Notify();
    session.client.Interrupt();
  });
  const absl::Cleanup join = [&] {
    returned.Notify();
    timer.join();
  };

  absl::StatusOr<v1::Job> job = session.client.Get(options.job_id);
  std::string situation = "out of reach";
  const auto done = [&](const v1::WatchJobResponse& news) {
    if (!news.has_status()) return false;
    const v1::JobStatus& status = news.status();
    const bool waits = status.state() != v1::JOB_STATE_RUNNING && !HasEnded(status.state());
    const std::string now = Situation(status);
    if (std::exchange(situation, now) != now && waits) {
      session.console.Note(absl::StrCat("job ", options.job_id, " is ", situation));
    }
    return options.step && status.step_state().step() >= *options.step;
  };
  const absl::StatusOr<v1::JobStatus> end =
      job.ok() ? WatchUntil(session.client, Client::Place::Now(job->id(), job->status()), done)
               : job.status();
  if (!end.ok() && late.HasBeenNotified()) {
    return absl::DeadlineExceededError(
        absl::StrCat("after ", *options.timeout, " s, job ", options.job_id, " is ", situation));
  }
  ZEROD_RETURN_IF_ERROR(end.status());
  *job->mutable_status() = *end;
  if (options.json) session.Print(JobJson(*job));
  ZEROD_RETURN_IF_ERROR(Verdict(*job));
  if (options.json) return absl::OkStatus();
  const int64_t step = end->step_state().step();
  session.console.Line(absl::StrCat(
      "Job ", job->id(), HasEnded(end->state()) ? " succeeded after step " : " is at step ", step,
      end->progress().has_loss() ? absl::StrFormat(", with loss %.4f.", end->progress().loss())
                                 : "."));
  return absl::OkStatus();
}

// Otherwise a log in its --out would be another job's.
absl::Status CheckHasRun(const v1::Job& job) {
  const v1::JobStatus& status = job.status();
  if (HasRun(status)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(
      "job ", job.id(), " has no log, since no rank of it has started. Its state is ",
      StateWord(status.state()), status.reason().empty() ? "" : ": ", status.reason()));
}

absl::Status Logs(const LogsOptions& options, const Session& session) {
  constexpr size_t kLongestLine = 1 << 20;
  if (options.job_id.empty() == options.worker.empty()) {
    return absl::InvalidArgumentError("name either a job or a --worker");
  }
  v1::ReadLogRequest request;
  request.set_job_id(options.job_id);
  request.set_rank(options.rank.value_or(0));
  request.set_worker(options.worker);
  request.set_offset(-options.bytes.value_or(0));
  // Whole lines, so that no character is cut in two.
  std::string line;
  const auto print = [&](std::string_view bytes) {
    line += bytes;
    const size_t end = line.size() > kLongestLine && bytes.find('\n') == std::string_view::npos
                           ? line.size()
                           : line.rfind('\n');
    if (end != std::string::npos) {
      session.console.Line(std::string_view(line).substr(0, end));
      line.erase(0, end + 1);
    }
    return session.console.reader_left() ? absl::CancelledError("") : absl::OkStatus();
  };
  const absl::Cleanup flush = [&] {
    if (!line.empty()) session.console.Line(line);
  };
  while (true) {
    bool more = options.follow;
    absl::Status status;
    if (!options.job_id.empty()) {
      ZEROD_ASSIGN_OR_RETURN(const v1::Job job, session.client.Get(options.job_id));
      more = more && !HasEnded(job.status().state());
      status = CheckHasRun(job);
    }
    if (status.ok()) status = session.client.ReadLog(request, print);
    const bool not_begun = !options.job_id.empty() && absl::IsNotFound(status);
    if (!more || (!status.ok() && !not_begun)) return status;
    ZEROD_RETURN_IF_ERROR(session.client.Sleep(absl::Seconds(1)));
  }
}

}  // namespace

void AddWatchCommands(Commands& commands) {
  const RemoteFlags flags{.job_id = true, .json = true};
  const auto watch = AddRemote(commands, "watch", "Follow a job until it ends", flags, Watch);
  watch.app.add_flag("--history", watch.options.history, "Also show the steps and events so far");

  const auto wait = AddRemote(commands, "wait", "Wait until a job ends", flags, Wait);
  AddWhole(wait.app, "--step", wait.options.step, 1,
           "Wait only until the job has completed this step");
  AddSeconds(wait.app, "--timeout", wait.options.timeout,
             "Give up after this long, with exit status 1");

  auto [app, options] = AddRemote(commands, "logs", "Print a rank's or a worker's log", {}, Logs);
  AddText(app, "ID", options.job_id, "", "The job's id or name");
  CLI::Option* rank =
      AddWhole(app, "--rank", options.rank, 0, "Rank of the job whose log to print (default: 0)");
  AddText(app, "--worker", options.worker, "NAME", "Print this worker's own log instead of a job's")
      ->excludes(rank);
  AddWhole(app, "--bytes", options.bytes, 1, "Print only the last N bytes");
  app.add_flag("-f,--follow", options.follow, "Keep printing as the log grows");
}

}  // namespace zerod
