#include "job/prepare/job_file.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "core/version.h"
#include "host/flags/suggestions.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/train_flags.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kRecorded[] = "recorded";
constexpr int64_t kMostValues = 100'000;
constexpr int kMostNesting = 32;

bool TakesValue(const CLI::Option& flag) { return flag.get_items_expected_max() > 0; }

// YAML::LoadAll() would never return from a stray comma, at which it finds one empty document after
// another.
bool IsOneDocument(const std::string& text) {
  struct : YAML::EventHandler {
    using Mark = const YAML::Mark&;
    using Text = const std::string&;
    void OnDocumentStart(Mark) override {}
    void OnDocumentEnd() override {}
    void OnNull(Mark, YAML::anchor_t) override {}
    void OnAlias(Mark, YAML::anchor_t) override {}
    void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
    void OnSequenceStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
    void OnSequenceEnd() override {}
    void OnMapStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
    void OnMapEnd() override {}
  } skip;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  return parser.HandleNextDocument(skip) && !parser.HandleNextDocument(skip);
}

// An alias may repeat its value without end, so the file's size limits nothing.
class AliasBudget {
 public:
  // Counts a key or a value, and returns its text. That of a collection is empty.
  const std::string& Spend(const YAML::Node& node) {
    bytes_ -= std::ssize(node.Scalar());
    if (--nodes_ < 0 || bytes_ < 0) throw std::runtime_error("it is too large");
    return node.Scalar();
  }

 private:
  int64_t nodes_ = kMostValues;
  int64_t bytes_ = 4 << 20;
};

Json ToJson(const YAML::Node& node, int depth, AliasBudget& budget) {
  if (depth > kMostNesting) throw std::runtime_error("it is nested too deeply");
  const std::string& text = budget.Spend(node);
  if (node.IsScalar()) {
    if (node.Tag() != "?") return text;  // It is quoted.
    if (bool on = false; text.size() >= 4 && YAML::convert<bool>::decode(node, on)) return on;
    const Json number = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    return number.is_number() ? number : Json(text);
  }
  Json json = node.IsMap() ? Json::object() : node.IsSequence() ? Json::array() : Json();
  for (const auto& item : node) {
    if (node.IsMap()) {
      json[budget.Spend(item.first)] = ToJson(item.second, depth + 1, budget);
    } else {
      json.push_back(ToJson(item, depth + 1, budget));
    }
  }
  return json;
}

// What follows `flag` on a command line, for each time that it stands there.
std::vector<std::string> ValuesOf(const CLI::Option& flag, const YAML::Node& node,
                                  AliasBudget& budget) {
  const auto text = [&budget](const YAML::Node& value) {
    return value.IsScalar()
               ? budget.Spend(value)
               : ToJson(value, 0, budget).dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  if (!TakesValue(flag)) {
    if (bool on = false; YAML::convert<bool>::decode(node, on)) return {on ? "true" : "false"};
    throw std::runtime_error(flag.get_single_name() + " must be true or false");
  }
  std::vector<std::string> values;
  if (node.IsMap() && flag.get_name() == "--set") {
    for (const auto& item : node)
      values.push_back(budget.Spend(item.first) + "=" + text(item.second));
    return values;
  }
  if (!node.IsSequence()) return {text(node)};
  for (const YAML::Node& item : node) values.push_back(text(item));
  if (flag.get_name() == "--data" || flag.get_name() == "--set" || values.empty()) return values;
  return {absl::StrJoin(values, ",")};
}

std::vector<std::string> FlagsIn(const std::string& text, const CLI::App& command,
                                 const std::set<const CLI::Option*>& replaced) {
  const YAML::Node document = YAML::Load(text);
  if (!document.IsMap() || !IsOneDocument(text)) {
    throw std::runtime_error(
        "it must be one mapping of flags' names to values, such as `lr: 1e-4`");
  }
  std::vector<std::string> words;
  std::set<const CLI::Option*> seen;
  AliasBudget budget;
  for (const auto& entry : document) {
    const std::string& key = entry.first.Scalar();
    const std::string name = "--" + absl::StrReplaceAll(key, {{"_", "-"}});
    const CLI::Option* flag =
        name == "--job" || name == "--help" ? nullptr : command.get_option_no_throw(name);
    if (flag == nullptr) {
      throw std::runtime_error(
          absl::StrCat("unknown key '", key, "'", SuggestFlag(command, name, "")));
    }
    if (!seen.insert(flag).second)
      throw std::runtime_error(absl::StrCat("it has '", key, "' twice"));
    if (replaced.contains(flag) || entry.second.IsNull()) continue;
    for (const std::string& value : ValuesOf(*flag, entry.second, budget)) {
      if (value.empty()) throw std::runtime_error(absl::StrCat("'", key, "' is empty"));
      words.push_back(absl::StrCat(name, "=", value));
    }
  }
  return words;
}

Json Fingerprints(const JobSpec& job) {
  Json all = {{"model", job.model_fingerprint}, {"data", job.data_fingerprint}};
  if (const BuiltInSpec* model = job.built_in()) {
    all["model"] = absl::StrCat(job.model_fingerprint, "-", model->weights_digest.value_or("0"));
    if (!model->adapter_digest.empty()) all["adapter"] = model->adapter_digest;
  }
  return all;
}

}  // namespace

void AddJobFileFlag(CLI::App& command) {
  command.add_option("--job")
      ->description(
          "YAML or JSON whose keys are these flags' names, such as a run's job.json. Flags win")
      ->type_name("FILE");
}

absl::StatusOr<std::vector<std::string>> WithJobFile(const CLI::App& command,
                                                     std::vector<std::string> words) {
  std::optional<std::string> path;
  std::set<const CLI::Option*> replaced;
  // Up to the first word that is no flag of the command's: those of a script may follow.
  for (size_t i = 0; i < words.size() && words[i].starts_with("--"); ++i) {
    auto [name, value] =
        std::pair<std::string, std::string>(absl::StrSplit(words[i], absl::MaxSplits('=', 1)));
    const CLI::Option* flag = command.get_option_no_throw(name);
    if (flag == nullptr) break;
    if (name == words[i] && TakesValue(*flag) && i + 1 < words.size()) value = words[++i];
    if (name == "--job") path = value;
    if (name != "--set") replaced.insert(flag);
    if (name == "--model") replaced.insert(command.get_option_no_throw("--revision"));
    for (const CLI::Option* other : flag->get_excludes()) replaced.insert(other);
  }
  if (!path) return words;
  ZEROD_ASSIGN_OR_RETURN(std::string text, ReadSettings("--job", *path, "a YAML or JSON file"));
  // YAML has all of JSON but for its escapes of surrogates, and tabs.
  if (CheckJsonLimits(text, kMostValues).ok() && Json::accept(text))
    text = Json::parse(text).dump();
  try {
    const std::vector<std::string> flags = FlagsIn(text, command, replaced);
    words.insert(words.begin(), flags.begin(), flags.end());
    return words;
  } catch (const std::runtime_error& error) {
    return absl::InvalidArgumentError(absl::StrCat("--job ", *path, ": ", error.what()));
  }
}

std::string RecordJob(const TrainOptions& options, const JobSpec& job) {
  Json record;
  for (const auto& [name, type, values] : options.given) {
    if (name == "job" || name == "lease") continue;
    Json list = Json::array();
    for (const std::string& value : values) {
      const bool is_path =
          !IsUrl(value) && (type == "DIR|HUB_ID" ? IsDirectory(value)
                                                 : IsPathType(type) && !(options.registered &&
                                                                         name.ends_with("data")));
      const bool is_number =
          (type == "N" || type == "X" || type == "SECONDS") && Json::accept(value);
      std::error_code ignored;
      list.push_back(type.empty() ? Json(true)
                     : is_number  ? Json::parse(value)
                     : is_path    ? Json(std::filesystem::absolute(value, ignored))
                                  : Json(value));
    }
    record[absl::StrReplaceAll(name, {{"-", "_"}})] = list.size() == 1 ? list[0] : list;
  }
  if (const BuiltInSpec* model = job.built_in()) {
    const std::optional<HubSnapshot> snapshot = HubSnapshot::At(model->model_dir);
    if (snapshot && snapshot->id == options.model) record["revision"] = snapshot->commit;
    // A later zerod may have it built in.
    if (model->transformers && options.implementation == TrainOptions::Implementation::kAuto) {
      record["implementation"] = "transformers";
    }
  }
  record["workers"] = job.workers;
  record["threads"] = job.threads;
  Json& config = record["config"] = Json::parse(job.config_json);
  // Then another --steps or --epochs stretches the schedule.
  if (const Json::json_pointer total("/scheduler/params/total_num_steps");
      config.contains(total) && config[total] == job.steps) {
    config[total] = "auto";
  }
  record[kRecorded] = {{"zerod", kVersion}, {"steps", job.steps}};
  record[kRecorded].update(Fingerprints(job));
  return record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool IsRecordOfJob(const std::string& text) {
  return CheckJsonLimits(text, kMostValues).ok() &&
         Json::parse(text, nullptr, /*allow_exceptions=*/false).contains(kRecorded);
}

std::vector<std::string> CompareWithRecord(const TrainOptions& options, const JobSpec& job) {
  if (!CheckJsonLimits(options.recorded, kMostValues).ok()) return {};
  const Json recorded = Json::parse(options.recorded, nullptr, /*allow_exceptions=*/false);
  const Json now = Fingerprints(job);
  std::vector<std::string> warnings;
  for (const auto& [what, value] : now.items()) {
    if (!recorded.contains(what) || recorded[what] == value) continue;
    warnings.push_back(absl::StrCat("the ", what, " is not that of the run which --job records"));
  }
  return warnings;
}

}  // namespace zerod
