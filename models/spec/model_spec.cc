#include "models/spec/model_spec.h"

#include <algorithm>

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/config/flat_json.h"
#include "core/status_macros.h"
#include "models/spec/config_reader.h"

namespace zerod {
namespace {

// A base model, which has no output layer of its own, is welcome too.
void RequireClass(ModelConfigReader& in, const Architecture& architecture) {
  const JsonLeaf* list = in.Find("architectures");
  if (list == nullptr) return;
  for (const JsonLeaf& item : list->items) {
    if (absl::EqualsIgnoreCase(item.string, architecture.causal_lm)) continue;
    if (item.string == architecture.base_model) continue;
    in.Fail("architectures",
            absl::StrCat("is not supported: zerod trains ", architecture.causal_lm));
  }
}

// Null after a failure.
const Architecture* ReadArchitecture(ModelConfigReader& in) {
  const JsonLeaf* type = in.Find("model_type");
  if (const auto* found = type != nullptr ? FindArchitecture(type->string) : nullptr) return found;
  std::string known;
  for (const Architecture& architecture : Architectures()) {
    const bool is_last = &architecture == &Architectures().back();
    absl::StrAppend(&known, known.empty() ? "" : is_last ? " and " : ", ", architecture.model_type);
  }
  if (type == nullptr) in.Fail("model_type", "is missing: zerod has " + known + " built in");
  in.Lack("model_type", "zerod has " + known + " built in");
  return nullptr;
}

void ReadQuantization(ModelConfigReader& in, ModelSpec& spec) {
  const auto text = [&in](std::string_view key) {
    const JsonLeaf* leaf = in.Find(absl::StrCat("quantization_config.", key));
    return leaf != nullptr ? leaf->text : "";
  };
  // GPT-2's layers are saved transposed.
  if (text("quant_method") == R"("bitsandbytes")" && text("load_in_4bit") == "true" &&
      !spec.family->transposed) {
    // A name with a number in it is in a block.
    spec.stored_in_nf4 = text("bnb_4bit_quant_type") == R"("nf4")" &&
                         std::ranges::none_of(text("llm_int8_skip_modules"), absl::ascii_isdigit);
    return;
  }
  for (const char* section : {"quantization_config", "quantization"}) {
    if (in.HasSection(section)) in.Lack(section, "use the model before quantizing");
  }
}

void RefuseSharedOptions(ModelConfigReader& in) {
  if (in.Flag("add_cross_attention", false)) {
    in.Fail("add_cross_attention", "is not supported: zerod's models have no encoder");
  }
  if (!in.Flag("is_causal", true)) in.Fail("is_causal", "is not supported: attention is causal");
  if (in.HasSection("pruned_heads")) {
    in.Fail("pruned_heads", "is not supported: use the model before pruning");
  }
  if (in.HasSection("auto_map")) in.Lack("auto_map", "it names the model's own Python code");
}

}  // namespace

absl::StatusOr<ModelSpec> ParseModelSpec(std::string_view config_json) {
  absl::StatusOr<FlatJson> values = FlattenJson(config_json);
  if (!values.ok()) {
    // Python writes this where JSON has no number, as in the configs of state-space models.
    ModelConfigReader in(
        FlattenJson(absl::StrReplaceAll(config_json, {{"Infinity", "0"}})).value_or(FlatJson()));
    if (ReadArchitecture(in) == nullptr && absl::IsUnimplemented(in.status())) return in.status();
    return absl::InvalidArgumentError(absl::StrCat("config.json ", values.status().message()));
  }
  ModelConfigReader in(*std::move(values));
  ModelSpec spec;
  const Architecture* architecture = ReadArchitecture(in);
  if (architecture == nullptr) return in.status();
  spec.architecture = architecture->causal_lm;
  spec.family = &architecture->family;
  RequireClass(in, *architecture);
  architecture->read_config(in, spec);
  RefuseSharedOptions(in);
  ReadQuantization(in, spec);
  spec.init_std = in.Number("initializer_range", spec.init_std);
  ZEROD_RETURN_IF_ERROR(in.status());
  // Small models often keep the token numbers of the full-size one.
  for (std::optional<int64_t>* token : {&spec.eos_token, &spec.pad_token}) {
    if (*token && (**token < 0 || **token >= spec.vocab)) token->reset();
  }
  return spec;
}

}  // namespace zerod
