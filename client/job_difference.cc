#include "client/job_difference.h"

#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/flat_json.h"

namespace zerod {
namespace {

std::string Change(std::string_view what, std::string_view before, std::string_view now) {
  return absl::StrCat(what, " was ", before, " and is now ", now);
}

std::string Dtype(v1::Precision precision) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::Precision_Name(precision), "PRECISION_"));
}

std::string Rows(const v1::JobSpec& spec) {
  return spec.has_row_limit() ? absl::StrCat(spec.row_limit()) : "unlimited";
}

const char* OnOff(bool on) { return on ? "on" : "off"; }

void CompareConfigs(const std::string& before, const std::string& now,
                    std::vector<std::string>& differences) {
  const FlatJson old_keys = FlattenJson(before).value_or(FlatJson());
  const FlatJson new_keys = FlattenJson(now).value_or(FlatJson());
  for (const auto& [key, value] : old_keys) {
    const JsonLeaf* other = FindLeaf(new_keys, key);
    if (other != nullptr && other->SameValue(value)) continue;
    differences.push_back(Change(key, value.text, other == nullptr ? "unset" : other->text));
  }
  for (const auto& [key, value] : new_keys) {
    if (!old_keys.contains(key)) differences.push_back(Change(key, "unset", value.text));
  }
}

}  // namespace

std::vector<std::string> JobDifferences(const v1::Job& before, const v1::SubmitJobRequest& now) {
  const v1::JobSpec& a = before.spec();
  const v1::JobSpec& b = now.spec();
  std::vector<std::string> differences;
  const auto compare = [&](std::string_view what, std::string_view was, std::string_view is) {
    if (was != is) differences.push_back(Change(what, was, is));
  };
  compare("--from-scratch", OnOff(a.from_scratch()), OnOff(b.from_scratch()));
  if (a.from_scratch() == b.from_scratch() &&
      before.fingerprints().model() != now.fingerprints().model()) {
    differences.push_back(a.model_dir() == b.model_dir()
                              ? absl::StrCat("the model in ", a.model_dir(), " has changed")
                              : Change("--model", a.model_dir(), b.model_dir()));
  }
  if (before.fingerprints().data() != now.fingerprints().data()) {
    differences.emplace_back("the rows of data differ (--data, --seq-len or the tokenizer)");
  }
  compare("the number of steps", absl::StrCat(a.steps()), absl::StrCat(b.steps()));
  if (a.steps() == b.steps()) compare("the number of rows (--epochs)", Rows(a), Rows(b));
  compare("--no-shuffle", OnOff(!a.shuffle()), OnOff(!b.shuffle()));
  compare("--export-dtype", Dtype(a.export_precision()), Dtype(b.export_precision()));
  CompareConfigs(a.config_json(), b.config_json(), differences);
  return differences;
}

}  // namespace zerod
