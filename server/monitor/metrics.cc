#include "server/monitor/metrics.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "rpc/job_status.h"
#include "utf8proc.h"

namespace zerod {
namespace {

using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// One byte that is not UTF-8 would make Prometheus drop the whole scrape. It becomes %XX.
std::string LabelValue(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(bytes, std::ssize(text), &code);
    if (length > 0 && code != 0) {
      valid += text.substr(0, length);
    } else {
      absl::StrAppend(&valid, "%", absl::Hex(bytes[0], absl::kZeroPad2));
    }
    text.remove_prefix(std::max<utf8proc_ssize_t>(length, 1));
  }
  return absl::StrReplaceAll(valid, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}});
}

std::string SampleValue(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return ExactText(value);
}

// The format wants each metric's samples together.
class Exposition {
 public:
  // A name that ends in _total is a counter, and any other a gauge.
  void Add(std::string_view name, std::string_view help, Labels labels, double value) {
    std::string& text = metrics_[name];
    if (text.empty()) {
      absl::StrAppend(&text, "# HELP ", name, " ", help, "\n# TYPE ", name,
                      name.ends_with("_total") ? " counter\n" : " gauge\n");
    }
    text += name;
    std::string_view before = "{";
    for (const auto& [label, content] : labels) {
      absl::StrAppend(&text, std::exchange(before, ","), label, "=\"", LabelValue(content), "\"");
    }
    absl::StrAppend(&text, "} ", SampleValue(value), "\n");
  }

  std::string Text() const {
    std::string all;
    for (const auto& [name, text] : metrics_) all += text;
    return all;
  }

 private:
  std::map<std::string_view, std::string> metrics_;  // The names are literals.
};

void AddJob(const v1::Job& job, Exposition& out) {
  const v1::JobStatus& status = job.status();
  const v1::Progress& progress = status.progress();
  const auto add = [&](std::string_view name, std::string_view help, double value) {
    out.Add(name, help, {{"job_id", job.id()}}, value);
  };
  out.Add("zerod_job_info", "Always 1.", {{"job_id", job.id()}, {"name", job.name()}}, 1);
  out.Add("zerod_job_state", "1, for the state that the job is in.",
          {{"job_id", job.id()}, {"state", StateWord(status.state())}}, 1);
  if (progress.steps() == 0 && !job.spec().has_script()) return;  // It is not prepared yet.

  add("zerod_job_step", "Steps decided. It falls when the job rolls back.",
      status.step_state().step());
  if (progress.steps() > 0) {
    add("zerod_job_planned_steps", "Steps that the job is to take.", progress.steps());
  }
  add("zerod_job_skipped_steps", "Steps that changed no weight.", progress.skipped_steps());
  add("zerod_job_checkpoint_step", "The newest checkpoint's step, or 0.", status.checkpoint_step());
  add("zerod_job_recoveries_total", "Times that the job rolled back because of a fault.",
      status.recoveries());
  add("zerod_job_loss_scale", "The next step's loss scale.",
      status.step_state().loss_scale().scale());
  const bool runs = status.state() == v1::JOB_STATE_RUNNING;
  add("zerod_job_workers", "Workers that run the job.", runs ? status.members_size() : 0);
  add("zerod_job_wanted_workers", "Workers that the job asks for.", status.wanted_workers());
  add("zerod_job_tokens_per_second", "Over the latest steps; 0 unless the job runs.",
      progress.tokens_per_second());
  if (progress.has_loss()) add("zerod_job_loss", "Of the latest step.", progress.loss());
  if (progress.has_lr()) add("zerod_job_learning_rate", "Of the latest step.", progress.lr());
  if (progress.has_grad_norm()) {
    add("zerod_job_grad_norm", "Of the latest step, before clipping.", progress.grad_norm());
  }
  if (status.has_evaluation()) {
    add("zerod_job_eval_loss", "Of the latest evaluation.", status.evaluation().loss());
  }
  if (progress.seconds_per_step() > 0) {
    add("zerod_job_step_seconds", "A step's time, over the latest steps.",
        progress.seconds_per_step());
    add("zerod_job_remaining_seconds", "Time left at that pace.", progress.seconds_left());
  }
  if (!status.straggler().empty()) {
    out.Add("zerod_job_straggler", "1, for a worker that the others wait for.",
            {{"job_id", job.id()}, {"worker", status.straggler()}}, 1);
  }
}

void AddWorker(const v1::Worker& worker, Exposition& out) {
  const std::string& name = worker.id().name();
  out.Add("zerod_worker_info", "Always 1.",
          {{"worker", name}, {"host", worker.info().host()}, {"device", worker.info().device()}},
          1);
  if (!worker.rank().has_usage()) return;
  const v1::RankUsage& usage = worker.rank().usage();
  const auto add = [&](std::string_view metric, std::string_view help, double value) {
    out.Add(metric, help, {{"worker", name}, {"job_id", worker.job_id()}}, value);
  };
  add("zerod_worker_memory_bytes", "Its rank's memory.", usage.memory_bytes());
  add("zerod_worker_peak_memory_bytes", "Its rank's most memory.", usage.peak_memory_bytes());
  add("zerod_worker_compute_seconds", "Its work in its latest step.", usage.compute_seconds());
  add("zerod_worker_wait_seconds", "Its waiting in its latest step.", usage.wait_seconds());
}

}  // namespace

absl::StatusOr<std::string> PrometheusMetrics(const ClusterView& cluster) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs,
                         CurrentJobs(cluster, kNewestJobsInMetrics));
  ZEROD_ASSIGN_OR_RETURN(const v1::ListWorkersResponse pool, cluster.ListWorkers());
  Exposition out;
  std::map<v1::JobState, int> jobs_in;
  for (const v1::Job& job : jobs) {
    ++jobs_in[job.status().state()];
    AddJob(job, out);
  }
  for (const v1::JobState state : {v1::JOB_STATE_QUEUED, v1::JOB_STATE_RUNNING,
                                   v1::JOB_STATE_RECOVERING, v1::JOB_STATE_PAUSED}) {
    out.Add("zerod_jobs", "Jobs that have not ended.", {{"state", StateWord(state)}},
            jobs_in[state]);
  }
  std::map<std::string_view, int> workers_in = {
      {"busy", 0}, {"draining", 0}, {"free", 0}, {"set_aside", 0}};
  for (const v1::Worker& worker : pool.workers()) {
    const char* idle = worker.set_aside().empty() ? "free" : "set_aside";
    ++workers_in[worker.draining() ? "draining" : worker.job_id().empty() ? idle : "busy"];
    AddWorker(worker, out);
  }
  for (const auto& [state, count] : workers_in) {
    out.Add("zerod_workers", "Workers that are connected.", {{"state", state}}, count);
  }
  return out.Text();
}

}  // namespace zerod
