#include "core/config/config_keys.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "job/plan/resolve_config.h"
#include "tests/core/support.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Type = ConfigKey::Type;

// The config that holds only `path`, whose wildcard stands for some key.
std::string ConfigWith(std::string path, std::string_view value) {
  if (path.ends_with('*')) path.back() = 'x';
  FlatJson values = Must(FlattenJson(value, path));
  if (path.starts_with("optimizer.")) values.emplace("optimizer.type", JsonLeaf::String("Adam"));
  if (path.starts_with("scheduler."))
    values.emplace("scheduler.type", JsonLeaf::String("WarmupLR"));
  return WriteJson(values);
}

absl::StatusOr<TrainConfig> ParseWith(const std::string& path, std::string_view value) {
  return ParseConfig(ConfigWith(path, value), 1);
}

std::string WarningsOf(const absl::StatusOr<TrainConfig>& config) {
  return absl::StrJoin(Must(config).warnings, "\n");
}

// Whether the config is refused, and passes with each --set that the refusal offers.
testing::AssertionResult GetsPastAsAdvised(const std::string& config) {
  ConfigRequest request{.config_text = config,
                        .workers = 2,
                        .model = Must(ParseModelSpec(R"({"model_type": "gpt2"})")),
                        .dataset_rows = 10};
  const absl::Status refusal = ResolveConfig(request).status();
  for (const std::string_view line : absl::StrSplit(refusal.message(), '\n', absl::SkipEmpty())) {
    const std::vector<std::string> parts = absl::StrSplit(line, "add --set ");
    if (parts.size() == 2) request.overrides.push_back(parts[1]);
  }
  const absl::Status then = ResolveConfig(request).status();
  if (!refusal.ok() && then.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << config << ": first " << refusal << ", then " << then;
}

TEST(ConfigKeys, EachHasOneEntry) {
  std::set<std::string> paths;
  for (const ConfigKey& key : ConfigKeys()) EXPECT_TRUE(paths.insert(key.path).second) << key.path;
}

TEST(ConfigKeys, EachHonouredKeyRefusesAWrongTypeOrRange) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.fate != Fate::kHonoured) continue;
    std::vector<std::string> values = {"[1]", key.min == -1 ? "-2" : "-1", "1e300"};
    if (key.type != Type::kText && key.type != Type::kNames) values.emplace_back(R"("text")");
    if (key.type != Type::kNumber) values.emplace_back("1.5");
    if (key.type != Type::kBool) values.emplace_back("true");
    for (const std::string& value : values) {
      EXPECT_TRUE(IsRefused(ParseWith(key.path, value), {key.path, "must be"})) << value;
    }
  }
  EXPECT_TRUE(IsRefused(ParseWith("fp16", "true"), {"must be an object", "fp16.enabled"}));
  EXPECT_TRUE(IsRefused(ParseWith("gradient_clipping.value", "1"), {"must be one value"}));
}

TEST(ConfigKeys, EachRefusalGivesTheSetThatGetsPastIt) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.fate != Fate::kRefused) continue;
    EXPECT_TRUE(IsRefused(ParseWith(key.path, "2"), {"is not supported", key.note})) << key.path;
    EXPECT_TRUE(GetsPastAsAdvised(ConfigWith(key.path, "2")));
    if (key.off.empty()) continue;
    EXPECT_EQ(WarningsOf(ParseWith(key.path, key.off)), "");
    EXPECT_EQ(WarningsOf(ParseWith(key.path, R"("auto")")), "");
  }
  EXPECT_TRUE(GetsPastAsAdvised(R"({
      "optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 5, "momentum": 0.5}},
      "scheduler": {"type": "StepLR", "params": {"gamma": 0.5}},
      "compression_training": {"mode": "dense", "block": 8}})"));
  EXPECT_TRUE(GetsPastAsAdvised(R"({"train_batch_size": 64, "gradient_accumulation_steps": 1,
      "train_micro_batch_size_per_gpu": 8})"));
}

TEST(ConfigKeys, ThoseWithNoEffectShareOneWarningAndTakeAnyValue) {
  EXPECT_EQ(WarningsOf(ParseConfig(R"({"steps_per_print": "auto", "_note": "x",
      "comet": {"enabled": true, "team": "a"}, "zero_optimization": {"sub_group_size": -1}})",
                                   1)),
            "these config keys have no effect in zerod: comet, steps_per_print, "
            "zero_optimization.sub_group_size");
}

TEST(ConfigKeys, ThoseOfDeepSpeed020AreKnown) {
  EXPECT_TRUE(IsRefused(ParseWith("quantization", R"({"subchannel": {"int8": {"enabled": true}}})"),
                        {"quantization is not supported"}));
  EXPECT_EQ(WarningsOf(ParseWith("zero_optimization", R"({"parameter_alignment": true})")),
            "these config keys have no effect in zerod: zero_optimization.parameter_alignment");
}

TEST(ConfigKeys, ASavingThatZerodLacksGetsAWarningOfItsOwn) {
  const std::string quantized = "zero_optimization.zero_quantized_gradients";
  EXPECT_TRUE(Says(WarningsOf(ParseWith(quantized, "true")), {quantized, "unquantized"}));
  EXPECT_EQ(WarningsOf(ParseWith(quantized, "false")), "");
  const TrainConfig nvme =
      Must(ParseWith("zero_optimization", R"({"stage": 3, "offload_param": {"device": "nvme"}})"));
  EXPECT_TRUE(nvme.zero.offload_param);
  EXPECT_TRUE(Says(nvme.warnings.at(0), {"nvme", "cpu", "no nvme_path"}));
}

TEST(ConfigKeys, AnUnknownOrMisplacedOneGetsAWarningWithTheNearestRightOne) {
  for (const auto& [wrong, right] : std::map<std::string, std::string>{
           {"gradient_cliping", "gradient_clipping"},
           {"stage", "zero_optimization.stage"},
           {"optimizer.lr", "optimizer.params.lr"},
           {"fp16.gradient_clipping", "gradient_clipping"},
           {"fp16.enable", "fp16.enabled"},
           {"zero_optimisation.stage", "zero_optimization.stage"},
           {"zero_optimization.stage3_prefech_bucket_size",
            "zero_optimization.stage3_prefetch_bucket_size"},
           {"wandbb.enabled", "wandb.enabled"},
           {"train_step_batch_size", "train_micro_batch_size_per_gpu"}}) {
    EXPECT_TRUE(Says(WarningsOf(ParseWith(wrong, "1")), {wrong, "did you mean " + right + "?"}));
  }
  EXPECT_EQ(WarningsOf(ParseWith("frobnicator", R"({"enabled": "auto", "knobs": {"a": 1}})")),
            "unknown config key frobnicator is ignored: docs/config.md lists the keys");
}

// The manual's tables. Neighbours that agree in all but the name share a row.

std::string_view SectionOf(const ConfigKey& key) {
  const size_t dot = key.stem().rfind('.');
  return key.stem().substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string Code(std::string_view text) { return text.empty() ? "" : absl::StrCat("`", text, "`"); }

std::string Row(std::span<const ConfigKey> keys) {
  const ConfigKey& first = keys.front();
  std::string_view section = SectionOf(first);
  for (const ConfigKey& key : keys) section = SectionOf(key) == section ? section : "";
  std::vector<std::string> names;
  for (const ConfigKey& key : keys) {
    names.push_back(Code(key.path.substr(section.empty() ? 0 : section.size() + 1)));
  }
  const bool honoured = first.fate == Fate::kHonoured;
  std::string note(first.note);
  if (!honoured && !note.starts_with("zerod")) note[0] = absl::ascii_toupper(note[0]);
  return absl::StrCat("| ", Code(section), " | ", absl::StrJoin(names, ", "), " | ",
                      honoured ? std::string(first.fallback) : Code(first.off), " | ", note,
                      honoured ? "" : ".", " |");
}

std::vector<std::string> TableRows(Fate fate) {
  std::vector<std::string> rows;
  for (std::span<const ConfigKey> keys = ConfigKeys(); !keys.empty();) {
    const auto cells = [](const ConfigKey& key) {
      return std::tie(key.fate, key.note, key.fallback, key.off);
    };
    size_t count = 1;
    while (count < keys.size() && cells(keys[count]) == cells(keys[0])) ++count;
    if (keys[0].fate == fate) rows.push_back(Row(keys.first(count)));
    keys = keys.subspan(count);
  }
  return rows;
}

TEST(ConfigKeys, TheManualsTablesAreMadeFromThem) {
  std::map<std::string, Fate> headings = {{"## Honoured keys", Fate::kHonoured},
                                          {"## Keys with no effect", Fate::kNoEffect},
                                          {"## Refused keys", Fate::kRefused}};
  const std::vector<std::string> page = ReadSourceLines("docs/config.md");
  std::vector<std::string> made;
  std::vector<std::string> rows;
  bool in_table = false;
  for (const std::string& line : page) {
    if (const auto heading = headings.extract(line)) rows = TableRows(heading.mapped());
    in_table = in_table && line.starts_with('|');
    if (!in_table) made.push_back(line);
    if (rows.empty() || !line.starts_with("|---")) continue;
    made.insert(made.end(), rows.begin(), rows.end());
    rows.clear();
    in_table = true;
  }
  ASSERT_TRUE(headings.empty() && rows.empty());
  if (std::getenv("ZEROD_REWRITE_DOCS") != nullptr) {
    std::ofstream(SourcePath("docs/config.md")) << absl::StrJoin(made, "\n") << '\n';
  }
  EXPECT_TRUE(ReadSourceLines("docs/config.md") == made)
      << "run this test with ZEROD_REWRITE_DOCS=1";
}

}  // namespace
}  // namespace zerod
