#include "job/prepare/job_description.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/config/config_keys.h"
#include "core/config/flat_json.h"
#include "storage/checkpoint/header.h"

namespace zerod {
namespace {

// The keys are stored in manifests, so they never change.
template <typename Description, typename Visitor>
void VisitFields(Description& job, const Visitor& visit) {
  visit(kModelConfigKey, job.model_config);
  visit("model_dir", job.model_dir);
  visit("model_fingerprint", job.model_fingerprint);
  visit("data_fingerprint", job.data_fingerprint);
  visit("export_dtype", job.export_dtype);
  visit("from_scratch", job.from_scratch);
  visit("shuffle", job.shuffle);
  visit("steps", job.steps);
  visit("row_limit", job.row_limit);
  visit("threads", job.threads);
  visit("batch_workers", job.batch_workers);
  visit("fast_bf16", job.fast_bf16);
}

std::string Write(const std::string& value) { return value; }
std::string Write(bool value) { return value ? "true" : "false"; }
std::string Write(int value) { return absl::StrCat(value); }
std::string Write(int64_t value) { return absl::StrCat(value); }
std::string Write(const std::optional<int64_t>& value) { return value ? Write(*value) : "none"; }

bool Read(const std::string& text, std::string& value) {
  value = text;
  return true;
}
bool Read(const std::string& text, bool& value) { return absl::SimpleAtob(text, &value); }
bool Read(const std::string& text, int& value) { return absl::SimpleAtoi(text, &value); }
bool Read(const std::string& text, int64_t& value) { return absl::SimpleAtoi(text, &value); }
bool Read(const std::string& text, std::optional<int64_t>& value) {
  return text == "none" || Read(text, value.emplace());
}

std::string Change(std::string_view what, std::string_view before, std::string_view now) {
  return absl::StrCat(what, " was ", before, " and is now ", now);
}

const char* OnOff(bool on) { return on ? "on" : "off"; }

}  // namespace

absl::StatusOr<JobDescription> JobDescription::FromMap(
    const std::map<std::string, std::string>& map, std::string config_json) {
  JobDescription job{.config_json = std::move(config_json)};
  absl::Status status;
  VisitFields(job, [&](const char* key, auto& field) {
    const auto found = map.find(key);
    if (found != map.end() && Read(found->second, field)) return;
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("`zerod train` did not write it: its job has no valid '", key, "'")));
  });
  if (!status.ok()) return status;
  return job;
}

std::map<std::string, std::string> JobDescription::ToMap() const {
  std::map<std::string, std::string> map;
  VisitFields(*this, [&](const char* key, const auto& field) { map[key] = Write(field); });
  return map;
}

std::vector<std::string> ConfigDifferences(const std::string& before, const std::string& now) {
  const FlatJson old_keys = FlattenJson(before).value_or(FlatJson());
  const FlatJson new_keys = FlattenJson(now).value_or(FlatJson());
  std::vector<std::string> differences;
  for (const auto& [key, value] : old_keys) {
    const JsonLeaf* other = FindLeaf(new_keys, key);
    if ((other != nullptr && other->SameValue(value)) || !ShapesTheTraining(key)) continue;
    differences.push_back(Change(key, value.text, other == nullptr ? "unset" : other->text));
  }
  for (const auto& [key, value] : new_keys) {
    if (old_keys.contains(key) || !ShapesTheTraining(key)) continue;
    differences.push_back(Change(key, "unset", value.text));
  }
  return differences;
}

std::vector<std::string> JobDifferences(const JobDescription& before, const JobDescription& now) {
  std::vector<std::string> differences;
  if (before.from_scratch != now.from_scratch) {
    differences.push_back(
        Change("--from-scratch", OnOff(before.from_scratch), OnOff(now.from_scratch)));
  } else if (before.model_fingerprint != now.model_fingerprint) {
    differences.push_back(before.model_dir == now.model_dir
                              ? absl::StrCat("the model in ", now.model_dir, " has changed")
                              : Change("--model", before.model_dir, now.model_dir));
  }
  if (before.data_fingerprint != now.data_fingerprint) {
    differences.emplace_back("the rows of data differ (--data, --seq-len or the tokenizer)");
  }
  if (before.shuffle != now.shuffle) {
    differences.push_back(Change("--no-shuffle", OnOff(!before.shuffle), OnOff(!now.shuffle)));
  }
  std::ranges::move(ConfigDifferences(before.config_json, now.config_json),
                    std::back_inserter(differences));
  return differences;
}

}  // namespace zerod
