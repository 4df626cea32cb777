#include "core/job_description.h"

#include <concepts>
#include <limits>
#include <optional>
#include <utility>
#include <variant>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace zerod {
namespace {

// A field whose key is left out while it has its type's default, as in earlier releases' jobs.
template <typename T>
struct IfSet {
  T& value;
};
template <typename T>
IfSet(T&) -> IfSet<T>;

// The keys that have no field of their own in v1::JobSpec.
void VisitOwnKeys(auto& job, const auto& visit) {
  if (auto* built_in = std::get_if<BuiltInSpec>(&job.workload)) {
    visit("model_config", built_in->model_config);
    visit("chat_template", built_in->chat_template);
    visit("end_tokens", built_in->end_tokens);
    visit("own_files", built_in->own_files);
    visit("weights_digest", built_in->weights_digest);
    visit("weights_precision", built_in->weights_precision);
    visit("revision", built_in->revision);
    visit("vocab", IfSet{built_in->vocab});
    visit("trained_tokens", IfSet{built_in->trained_tokens});
    visit("adapter_digest", IfSet{built_in->adapter_digest});
    visit(kOmitsBaseKey, IfSet{built_in->omits_base});
    visit("no_merge", IfSet{built_in->no_merge});
    visit(kTransformersKey, IfSet{built_in->transformers});
    visit("trust_remote_code", IfSet{built_in->trust_remote_code});
    visit("peft_config", IfSet{built_in->peft_config});
  }
  if (auto* program = std::get_if<ProgramSpec>(&job.workload)) {
    visit("registered_eval_data", program->eval_data);
  }
  visit("run_id", job.run_id);
  visit("model_fingerprint", job.model_fingerprint);
  visit("data_fingerprint", job.data_fingerprint);
  visit("batch_workers", job.batch_workers);
  visit("fast_bf16", job.fast_bf16);
  visit("fitting_workers", job.fitting_workers);
  visit("most_threads", job.most_threads);
  visit("data_parts", IfSet{job.data_parts});
  visit("keep_best", IfSet{job.keep_best});
  visit("patience", IfSet{job.patience});
  visit("only_evaluates", IfSet{job.only_evaluates});
  visit(kEvalFingerprintKey, IfSet{job.eval_fingerprint});
  visit("replicate_every", IfSet{job.replicate_every});
  visit("stall_seconds", IfSet{job.stall_seconds});
}

// Those, and the keys that repeat a field so that a checkpoint resumes without the job store.
void VisitAllKeys(auto& job, const auto& visit) {
  VisitOwnKeys(job, visit);
  if (auto* built_in = std::get_if<BuiltInSpec>(&job.workload)) {
    visit("model_dir", built_in->model_dir);
    visit("from_scratch", built_in->from_scratch);
  }
  visit("export_dtype", job.export_precision);
  visit("shuffle", job.shuffle);
  visit("steps", job.steps);
  visit("row_limit", job.row_limit);
  visit("threads", job.threads);
}

// Of all optional values, only an unset row limit has a key.
constexpr char kNoRowLimit[] = "none";
using RowLimit = decltype(JobSpec::row_limit);
using KeyText = std::optional<std::string>;  // Nothing: the key is left out.

KeyText TextOf(const std::string& value) { return value; }
KeyText TextOf(bool value) { return value ? "true" : "false"; }
KeyText TextOf(std::signed_integral auto value) { return absl::StrCat(value); }
KeyText TextOf(Precision value) { return std::string(PrecisionName(value)); }
KeyText TextOf(const WorkerCounts& value) { return value.Format(); }
KeyText TextOf(const std::set<int32_t>& value) {
  return value.empty() ? KeyText() : absl::StrJoin(value, " ");
}
KeyText TextOf(const std::vector<DataPart>& value) {
  return absl::StrJoin(value, " ", [](std::string* out, const DataPart& part) {
    absl::StrAppend(out, part.rows, ":", part.weight);
  });
}
KeyText TextOf(const RowLimit& value) { return value ? TextOf(*value) : kNoRowLimit; }
template <typename T>
KeyText TextOf(const std::optional<T>& value) {
  return value ? TextOf(*value) : std::nullopt;
}
template <typename T>
KeyText TextOf(IfSet<T> field) {
  return field.value == T() ? std::nullopt : TextOf(field.value);
}

bool FromText(const std::string& text, std::string& value) {
  value = text;
  return true;
}
bool FromText(const std::string& text, bool& value) { return absl::SimpleAtob(text, &value); }
bool FromText(const std::string& text, std::signed_integral auto& value) {
  return absl::SimpleAtoi(text, &value);
}
bool FromText(const std::string& text, Precision& value) {
  const std::optional<Precision> named = PrecisionFromName(text);
  value = named.value_or(value);
  return named.has_value();
}
bool FromText(const std::string& text, std::optional<WorkerCounts>& value) {
  value = WorkerCounts::Parse(text);
  return value.has_value();
}
bool FromText(const std::string& text, std::set<int32_t>& value) {
  for (const std::string_view item : absl::StrSplit(text, ' ')) {
    int32_t number = 0;
    if (!absl::SimpleAtoi(item, &number)) return false;
    value.insert(number);
  }
  return true;
}
bool FromText(const std::string& text, std::vector<DataPart>& value) {
  int64_t room = std::numeric_limits<int64_t>::max();  // BatchPlan adds the rows up.
  for (const std::string_view item : absl::StrSplit(text, ' ')) {
    const std::pair<std::string, std::string> numbers = absl::StrSplit(item, ':');
    auto& [rows, weight] = value.emplace_back();
    if (!FromText(numbers.first, rows) || !FromText(numbers.second, weight)) return false;
    if (rows < 1 || rows > room || weight < 1) return false;
    room -= rows;
  }
  return true;
}
bool FromText(const std::string& text, RowLimit& value) {
  return text == kNoRowLimit || FromText(text, value.emplace());
}
template <typename T>
bool FromText(const std::string& text, std::optional<T>& value) {
  return FromText(text, value.emplace());
}
template <typename T>
bool FromText(const std::string& text, IfSet<T> field) {
  return FromText(text, field.value);
}

// A visitor that reads each key that is present, and names the first malformed one in `fault`.
auto KeyReader(const JobDescription& description, std::string& fault) {
  return [&description, &fault](const char* key, auto&& field) {
    const auto found = description.find(key);
    if (found != description.end() && !FromText(found->second, field) && fault.empty()) fault = key;
  };
}

JobSpec ReadAllKeys(const JobDescription& description, std::string& fault) {
  const auto read = KeyReader(description, fault);
  KeyText model_config;
  read("model_config", model_config);
  JobSpec job;
  if (model_config && model_config->empty()) {
    std::string name;
    read("model_dir", name);
    job.workload = ProgramSpec{.model = std::string(absl::StripPrefix(name, kRegisteredPrefix))};
  }
  VisitAllKeys(job, read);
  return job;
}

}  // namespace

JobDescription DescriptionOf(const JobSpec& job) {
  JobDescription description;
  VisitAllKeys(job, [&description](const char* key, const auto& field) {
    if (KeyText text = TextOf(field)) description[key] = *std::move(text);
  });
  if (const ProgramSpec* program = job.program()) {
    // A program has the keys of a built-in model, and is told from one by its empty config.
    description.insert(
        {{"model_config", ""}, {"model_dir", job.model_name()}, {"from_scratch", "false"}});
    if (program->eval_data.empty()) description.erase("registered_eval_data");
  }
  return description;
}

absl::Status CompleteFromDescription(const JobDescription& description, JobSpec& job) {
  std::string fault;
  VisitOwnKeys(job, KeyReader(description, fault));
  if (fault.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError("the job's description has no valid " + fault);
}

absl::StatusOr<JobSpec> DescribedJob(const JobDescription& description, std::string config_json) {
  std::string fault;
  JobSpec job = ReadAllKeys(description, fault);
  job.config_json = std::move(config_json);
  for (const auto& [key, text] : DescriptionOf(job)) {
    if (fault.empty() && !description.contains(key)) fault = key;
  }
  if (fault.empty()) return job;
  return absl::InvalidArgumentError(
      absl::StrCat("`zerod train` did not write it: its job has no valid '", fault, "'"));
}

WorkloadSpec DescribedWorkload(const JobDescription& description) {
  std::string fault;  // A client's own value for some other key must not stop an export.
  return ReadAllKeys(description, fault).workload;
}

}  // namespace zerod
