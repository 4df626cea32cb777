#include "job/prepare/job_differences.h"

#include <algorithm>
#include <iterator>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/config/config_keys.h"
#include "core/config/flat_json.h"

namespace zerod {
namespace {

std::string Change(std::string_view what, std::string_view before, std::string_view now) {
  return absl::StrCat(what, " was ", before, " and is now ", now);
}

const char* OnOff(bool on) { return on ? "on" : "off"; }

BuiltInSpec ModelOf(const JobSpec& job) {
  return job.built_in() != nullptr ? *job.built_in() : BuiltInSpec();
}

}  // namespace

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

bool HaveSameModel(const JobSpec& a, const JobSpec& b) {
  const auto has_digest = [](const JobSpec& job) {
    return job.built_in() != nullptr && job.built_in()->weights_digest;
  };
  return a.model_fingerprint == b.model_fingerprint &&
         (!has_digest(a) || !has_digest(b) ||
          a.built_in()->weights_digest == b.built_in()->weights_digest);
}

std::vector<std::string> JobDifferences(const JobSpec& before, const JobSpec& now) {
  std::vector<std::string> differences;
  const BuiltInSpec was = ModelOf(before);
  const BuiltInSpec is = ModelOf(now);
  const auto whose = [](const BuiltInSpec& model) {
    return model.transformers ? "transformers" : "native";
  };
  if (was.adapter_digest != is.adapter_digest)
    differences.emplace_back("it starts from another --adapter");
  if (was.from_scratch != is.from_scratch) {
    differences.push_back(
        Change("--from-scratch", OnOff(was.from_scratch), OnOff(is.from_scratch)));
  } else if (was.transformers != is.transformers) {
    differences.push_back(Change("--implementation", whose(was), whose(is)));
  } else if (was.trained_tokens != is.trained_tokens) {
    differences.emplace_back("it has other --add-tokens");
  } else if (!HaveSameModel(before, now)) {
    differences.push_back(before.model_name() == now.model_name()
                              ? absl::StrCat("the model in ", now.model_name(), " has changed")
                              : Change("--model", before.model_name(), now.model_name()));
  }
  if (before.data_fingerprint != now.data_fingerprint) {
    differences.emplace_back("the rows of data differ (--data, --seq-len or the tokenizer)");
  } else if (before.data_parts != now.data_parts) {
    differences.emplace_back("it has other --data-weights");
  }
  if (before.shuffle != now.shuffle) {
    differences.push_back(Change("--no-shuffle", OnOff(!before.shuffle), OnOff(!now.shuffle)));
  }
  std::ranges::move(ConfigDifferences(before.config_json, now.config_json),
                    std::back_inserter(differences));
  return differences;
}

}  // namespace zerod
