#include "models/hf/peft_adapter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/config/flat_json.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "models/hf/export_adapter.h"
#include "models/hf/folder_layout.h"
#include "models/spec/config_reader.h"
#include "models/spec/lora_layout.h"
#include "storage/files.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// The keys that zerod's LoRA follows, or that say nothing of what an adapter computes.
constexpr std::string_view kPlainKeys[] = {"auto_mapping",
                                           "base_model_name_or_path",
                                           "ensure_weight_tying",
                                           "exclude_modules",
                                           "fan_in_fan_out",
                                           "inference_mode",
                                           "layers_pattern",
                                           "layers_to_transform",
                                           "lora_alpha",
                                           "lora_dropout",
                                           "megatron_core",
                                           "modules_to_save",
                                           "peft_version",
                                           "qalora_group_size",
                                           "r",
                                           "revision",
                                           "target_modules",
                                           "task_type",
                                           "trainable_token_indices",
                                           "use_rslora"};

bool IsPlain(std::string_view key, const JsonLeaf& value) {
  if (std::ranges::count(kPlainKeys, key.substr(0, key.find('.'))) > 0) return true;
  if (key == "peft_type") return value.string == "LORA";
  // Other kinds of initialisation change the base.
  if (key == "init_lora_weights") return value.string.empty() || value.string == "gaussian";
  return std::ranges::count(std::array{"null", "false", "{}", "[]", "\"none\""}, value.text) > 0;
}

// The ids for the table whose module has that name, in the order of their rows.
std::vector<int64_t> TokensOf(const FlatJson& config, std::string_view table) {
  std::vector<int64_t> ids;
  for (const auto& [path, leaf] : config) {
    std::string_view key = path;
    if (!absl::ConsumePrefix(&key, "trainable_token_indices")) continue;
    if (!table.ends_with(absl::StripPrefix(key, "."))) continue;
    for (const JsonLeaf& id : leaf.items) ids.push_back(id.whole());
  }
  return ids;
}

struct AdapterFile {
  static absl::StatusOr<AdapterFile> Open(const fs::path& dir) {
    ZEROD_ASSIGN_OR_RETURN(const std::string text,
                           ReadFile(dir / kAdapterConfigFile, kMaxSettingsBytes));
    absl::StatusOr<FlatJson> config = FlattenJson(text);
    if (!config.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat((dir / kAdapterConfigFile).native(), " ", config.status().message()));
    }
    ZEROD_ASSIGN_OR_RETURN(File opened, File::Open(dir / kAdapterWeightsFile));
    AdapterFile result{text, *std::move(config), std::make_shared<File>(std::move(opened))};
    ZEROD_ASSIGN_OR_RETURN(const std::vector<StoredTensor> all,
                           ReadSafetensorsHeader(*result.file));
    for (const StoredTensor& tensor : all) {
      result.tensors.emplace(absl::StripPrefix(tensor.name, kPeftPrefix), tensor);
    }
    // Of a table that has grown, PEFT saves two more copies, which play no part.
    std::erase_if(result.tensors, [&result](const auto& entry) {
      const std::string plain = absl::StrReplaceAll(
          entry.first, {{".modules_to_save.", "."}, {".original_module.", "."}});
      return plain != entry.first && result.tensors.contains(plain);
    });
    return result;
  }

  std::string text;
  FlatJson config;
  std::shared_ptr<const File> file;
  std::map<std::string, StoredTensor> tensors;  // By their names in the model.
};

absl::Status OfAnotherModel(const PeftAdapter& adapter, std::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the adapter in ", adapter.dir.native(), " is for another base model: ", why,
      adapter.base.empty() ? "" : absl::StrCat(". It names ", adapter.base, " as its base")));
}

// All that an adapter of that rank could have: every layer's factors, the parameters, token rows.
absl::StatusOr<std::map<std::string, ParameterSpec>> ListPossible(const ModelSpec& model,
                                                                  int64_t rank) {
  ZEROD_ASSIGN_OR_RETURN(
      std::vector<ParameterSpec> all,
      ListAdapterParameters(model, {.rank = rank, .target_modules = {"all-linear"}}));
  std::ranges::copy(ListParameters(model), std::back_inserter(all));
  std::map<std::string, ParameterSpec> by_name;
  for (const ParameterSpec& parameter : all) by_name[parameter.name] = parameter;
  return by_name;
}

}  // namespace

absl::StatusOr<PeftAdapter> PeftAdapter::Open(const fs::path& dir) {
  for (const std::string_view name : {kAdapterConfigFile, kAdapterWeightsFile}) {
    if (IsFile(dir / name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(dir.native(), " is not a whole PEFT adapter: it has no ", name,
                     IsFile(dir / "adapter_model.bin")
                         ? ". zerod loads no pickle: load it with PEFT, and call save_pretrained()"
                         : ""));
  }
  ZEROD_ASSIGN_OR_RETURN(const AdapterFile stored, AdapterFile::Open(dir));
  ModelConfigReader in(stored.config);
  const auto text = [&in](const char* key) { return in.Find(key) ? in.Find(key)->string : ""; };
  PeftAdapter adapter{.dir = dir,
                      .config = stored.text,
                      .base = text("base_model_name_or_path"),
                      .base_revision = text("revision"),
                      .is_prompt = in.Find("num_virtual_tokens") != nullptr};
  if (text("peft_type").empty()) in.Fail("peft_type", "is missing");
  if (in.Find("task_type") && text("task_type") != "CAUSAL_LM") {
    in.Fail("task_type", "is not supported: zerod trains CAUSAL_LM");
  }
  LoraConfig& lora = adapter.lora;
  lora = {.rank = in.Size("r", 8),
          .alpha = in.Positive("lora_alpha", 8),
          .dropout = in.Dropout("lora_dropout", 0)};
  if (in.Flag("use_rslora", false)) lora.alpha *= std::sqrt(lora.rank);
  if (!in.status().ok()) {  // Its message begins with "config.json".
    return absl::InvalidArgumentError(
        absl::StrCat(dir.native(), "/adapter_", in.status().message()));
  }
  for (const auto& [key, value] : stored.config) {
    if (!IsPlain(key, value)) adapter.beyond_native = absl::StrCat("has ", key, " = ", value.text);
  }
  return adapter;
}

absl::Status PeftAdapter::Match(const ModelSpec& model) {
  ZEROD_ASSIGN_OR_RETURN(AdapterFile stored, AdapterFile::Open(dir));
  const std::vector<std::string> tables = TokenTables(model);
  const std::string head = HeadName(model);
  const auto note = [this](const std::string& why) {
    if (beyond_native.empty()) beyond_native = why;
  };
  vocab = model.vocab;
  trained_tokens.clear();
  for (const std::string& table : {tables[0], head}) {
    for (const char* ending : {".weight", ".base_layer.weight"}) {
      const auto found = stored.tensors.find(table + ending);
      if (found != stored.tensors.end() && found->second.shape.size() == 2)
        vocab = found->second.shape[0];
    }
    std::set<int64_t> listed;
    for (const int64_t id : TokensOf(stored.config, table)) {
      if (id < 0 || id >= kMaxWidth)
        return OfAnotherModel(*this, absl::StrCat("it has token ", id));
      if (!listed.insert(id).second) note(absl::StrCat("lists token ", id, " twice"));
      trained_tokens.insert(static_cast<int32_t>(id));
    }
  }
  if (!trained_tokens.empty()) vocab = std::max<int64_t>(vocab, *trained_tokens.rbegin() + 1);
  if (vocab < 1 || vocab > kMaxWidth)
    return OfAnotherModel(*this, absl::StrCat("it has ", vocab, " tokens"));

  // zerod keeps a tied table one, which PEFT does only if it is asked to.
  const ModelConfigReader in(stored.config);
  if (model.tied_head) {
    const bool saves =
        stored.tensors.erase(head + ".weight") + stored.tensors.count(tables[0] + ".weight") > 0;
    const JsonLeaf* ties = in.Find("ensure_weight_tying");
    if (saves && (ties == nullptr || !ties->is_true())) note("unties the embedding");
    stored.tensors.erase(head + kTokenRows);
  }

  ModelSpec grown = model;
  grown.vocab = vocab;
  grown.trained_tokens = trained_tokens;
  ZEROD_ASSIGN_OR_RETURN(const auto possible, ListPossible(grown, lora.rank));
  const JsonLeaf* saved_modules = in.Find("modules_to_save");
  std::set<std::string> layers;
  std::set<std::string> modules;
  for (const auto& [name, tensor] : stored.tensors) {
    const auto found = possible.find(name);
    const size_t adapted = name.find(".lora_");
    if (found == possible.end()) {
      const bool has_layer = adapted == std::string::npos || name.starts_with(head + ".") ||
                             possible.contains(name.substr(0, adapted) + ".weight");
      // transformers may know a layer under an older name.
      if (!has_layer && !model.outline) {
        return OfAnotherModel(*this, "--model has no " + name.substr(0, adapted));
      }
      note("has " + name);
    } else if (found->second.shape != tensor.shape) {
      if (!beyond_native.empty()) continue;  // Its ranks may differ. PEFT checks it.
      return OfAnotherModel(
          *this,
          absl::StrCat(name, " has the shape [", absl::StrJoin(tensor.shape, ", "),
                       "], and --model needs [", absl::StrJoin(found->second.shape, ", "), "]"));
    } else if (!IsFloatDtype(tensor.dtype)) {
      return absl::InvalidArgumentError(
          absl::StrCat(stored.file->path().native(), ": ", name, " has type ", tensor.dtype));
    } else if (adapted != std::string::npos) {
      layers.insert(name.substr(0, adapted));
    } else if (!name.ends_with(kTokenRows)) {
      modules.insert(name.substr(0, name.rfind('.')));
      if (saved_modules == nullptr) note("has a frozen " + name);
    }
  }
  lora.target_modules = BriefTargets(model, {layers.begin(), layers.end()});
  if (layers.empty()) lora.target_modules = {"all-linear"};
  lora.modules_to_save.assign(modules.begin(), modules.end());
  if (!beyond_native.empty() || model.outline) return absl::OkStatus();

  // A model with more layers has all of the adapter's, too.
  LoraConfig asked = lora;
  const JsonLeaf* targets = in.Find("target_modules");
  if (targets != nullptr && !in.Find("layers_to_transform") && !in.Find("exclude_modules")) {
    for (const JsonLeaf& target : targets->items) {
      if (ListLoraLayers(model, {.rank = 1, .target_modules = {target.string}}).ok()) {
        asked.target_modules.push_back(target.string);
      }
    }
  }
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ParameterSpec> needed,
                         ListAdapterParameters(grown, asked));
  for (const ParameterSpec& parameter : needed) {
    if (stored.tensors.contains(parameter.name)) continue;
    if (!parameter.name.ends_with(kTokenRows))
      return OfAnotherModel(*this, "it lacks " + parameter.name);
    note("trains tokens in only one of the embedding and the output layer");
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightReader> ReadStartOfAdapter(const ModelSpec& spec, const fs::path& dir,
                                                WeightReader base) {
  AdapterFile stored;
  if (!dir.empty()) {
    ZEROD_ASSIGN_OR_RETURN(stored, AdapterFile::Open(dir));
  }
  const std::vector<int64_t> tokens(spec.trained_tokens.begin(), spec.trained_tokens.end());
  return WeightReader([stored = std::move(stored), tokens, width = spec.hidden,
                       base = std::move(base)](const std::string& name, int64_t offset,
                                               std::span<float> out) -> absl::Status {
    const auto found = stored.tensors.find(name);
    const bool is_stored = found != stored.tensors.end();
    if (!name.ends_with(kTokenRows)) {
      // --add-tokens may have made a table longer since.
      const int64_t count =
          is_stored ? std::clamp<int64_t>(found->second.numel() - offset, 0, std::ssize(out)) : 0;
      if (count > 0)
        ZEROD_RETURN_IF_ERROR(ReadFloats(*stored.file, found->second, offset, out.first(count)));
      return count < std::ssize(out) ? base(name, offset + count, out.subspan(count))
                                     : absl::OkStatus();
    }
    const std::string table(absl::StripSuffix(name, kTokenRows));
    const std::vector<int64_t> known =
        is_stored ? TokensOf(stored.config, table) : std::vector<int64_t>();
    while (!out.empty()) {
      const std::span<float> part = out.first(std::min(std::ssize(out), width - offset % width));
      const int64_t token = tokens[offset / width];
      const int64_t row = std::ranges::find(known, token) - known.begin();
      ZEROD_RETURN_IF_ERROR(
          row < std::ssize(known)
              ? ReadFloats(*stored.file, found->second, row * width + offset % width, part)
              : base(table + ".weight", token * width + offset % width, part));
      offset += std::ssize(part);
      out = out.subspan(part.size());
    }
    return absl::OkStatus();
  });
}

}  // namespace zerod
