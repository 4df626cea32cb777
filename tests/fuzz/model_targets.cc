#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "models/hf/added_tokens.h"
#include "models/hf/export_adapter.h"
#include "models/hf/folder_layout.h"
#include "models/hf/four_bit_weight.h"
#include "models/hf/peft_adapter.h"
#include "models/spec/config_reader.h"
#include "storage/safetensors.h"
#include "tests/fuzz/targets.h"
#include "tests/support/model_fixture.h"

namespace zerod::fuzz {
namespace {

// Writes a safetensors file with a tensor for each line "NAME DTYPE SIDE...", after `prefix`.
// Mutations of a real file would seldom get past its header. The bytes begin with `data`.
absl::StatusOr<std::filesystem::path> WriteTensors(const std::filesystem::path& name,
                                                   std::string_view prefix, std::string_view lines,
                                                   std::string data = "") {
  constexpr int64_t kMostBytes = 1 << 17;
  std::vector<StoredTensor> tensors;
  int64_t total = 0;
  for (const std::string_view line : absl::StrSplit(lines, '\n', absl::SkipWhitespace())) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    int64_t bytes = words.size() < 2 ? 0 : ElementBytes(words[1]);
    if (bytes == 0 || !std::ranges::all_of(line, absl::ascii_isprint))
      return absl::InvalidArgumentError("no tensor");
    StoredTensor& tensor = tensors.emplace_back(absl::StrCat(prefix, words[0]), words[1]);
    for (const std::string& word : std::span(words).subspan(2)) {
      uint32_t side = 0;
      if (!absl::SimpleAtoi(word, &side) || bytes * side > kMostBytes - total)
        return absl::InvalidArgumentError("no shape");
      bytes *= side;
      tensor.shape.push_back(side);
    }
    total += bytes;
  }
  // As floats of any type, these are finite.
  while (std::ssize(data) < total) data += "0123456789:;<";
  return WriteScratch(name, EncodeSafetensorsHeader(tensors) + data.substr(0, total));
}

// adapter_config.json, and the tensors.
std::vector<std::string> AdapterSeeds() {
  constexpr std::string_view kFactors = R"(model.layers.0.self_attn.q_proj.lora_A.weight F32 2 32
model.layers.0.self_attn.q_proj.lora_B.weight BF16 32 2
)";
  return {absl::StrCat(R"({"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4,
      "lora_dropout": 0.1, "use_rslora": true, "bias": "none", "target_modules": ["q_proj"],
      "base_model_name_or_path": "org/base", "revision": null, "init_lora_weights": "gaussian",
      "modules_to_save": ["norm"], "ensure_weight_tying": false})",
                       kNextPart, kFactors, "model.norm.weight F16 32\n",
                       "model.norm.original_module.weight F16 32"),
          absl::StrCat(R"({"peft_type": "LORA", "r": 2, "lora_alpha": 2, "layers_to_transform": 0,
      "trainable_token_indices": {"embed_tokens": [257, 3], "lm_head": [3, 257]}})",
                       kNextPart, kFactors, "model.embed_tokens", kTokenRows, " F32 2 32\nlm_head",
                       kTokenRows, " F32 2 32"),
          absl::StrCat(R"({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4})", kNextPart,
                       "prompt_embeddings F32 4 32\nlm_head.weight F16 258 32")};
}

absl::Status CheckAdapter(PeftAdapter adapter, ModelSpec model) {
  ZEROD_RETURN_IF_ERROR(Verdict(adapter.Match(model)));
  Require(adapter.vocab > 0 &&
              (adapter.trained_tokens.empty() || *adapter.trained_tokens.rbegin() < adapter.vocab),
          "trained tokens are in the vocabulary");
  if (!adapter.beyond_native.empty()) return absl::OkStatus();

  model.vocab = adapter.vocab;
  model.trained_tokens = adapter.trained_tokens;
  const Adapter native = Adapter::Of(model, adapter.lora).value();
  const WeightReader base = [](auto&&...) { return absl::InternalError("it reads the base"); };
  const WeightReader read = ReadStartOfAdapter(model, adapter.dir, base).value();
  for (const ParameterSpec& parameter : native.parameters) {
    std::vector<float> values(parameter.numel());
    const absl::Status status = read(parameter.name, 0, values);
    // A table's list may leave out a token that the other table's has.
    Require(status.ok() || (absl::IsInternal(status) && parameter.name.ends_with(kTokenRows)),
            status.message());
  }
  if (adapter.lora.alpha > 1e9) return absl::OkStatus();  // A job's config would refuse it.
  WriteScratch(adapter.dir / kAdapterConfigFile, PeftConfig(model, native, ""));
  const absl::StatusOr<PeftAdapter> again = PeftAdapter::Open(adapter.dir);
  Require(again.ok() && again->lora.alpha == adapter.lora.alpha, "its export has the same scale");
  WriteScratch(adapter.dir / kAdapterConfigFile, adapter.config);
  return absl::OkStatus();
}

absl::Status RunAdapter(std::string_view input) {
  static const ModelSpec model = [] {
    ModelFixture llama = ModelFixture::Llama();
    llama.config["num_hidden_layers"] = "1";
    return llama.Spec();
  }();
  const std::filesystem::path name = "adapter";
  ZEROD_RETURN_IF_ERROR(
      WriteTensors(name / kAdapterWeightsFile, kPeftPrefix, Part(input, 1)).status());
  const absl::StatusOr<PeftAdapter> adapter =
      PeftAdapter::Open(WriteScratch(name / kAdapterConfigFile, Part(input, 0)).parent_path());
  ZEROD_RETURN_IF_ERROR(Verdict(adapter.status()));
  Require(!WithBase(adapter->config, "").empty(), "it can be given another base");
  ModelSpec tied = model;
  tied.tied_head = true;
  CheckAdapter(*adapter, tied).IgnoreError();
  return CheckAdapter(*adapter, model);
}

// The quant_state of the weight "w", and the other tensors.
std::vector<std::string> FourBitSeeds() {
  return {absl::StrCat(R"({"blocksize": 4, "dtype": "bfloat16", "shape": [3, 5]})", kNextPart,
                       "w U8 8 1\nw.quant_map F32 16\nw.absmax F32 4"),
          absl::StrCat(R"({"blocksize": 2, "dtype": "float16", "shape": [4, 5],
      "nested_blocksize": 3, "nested_offset": 0.25})",
                       kNextPart, "w BF16 5 1\nw.quant_map F32 16\nw.absmax U8 10\n",
                       "w.nested_quant_map F32 256\nw.nested_absmax F32 4")};
}

absl::Status RunFourBit(std::string_view input) {
  const std::string state(Part(input, 0));
  ZEROD_ASSIGN_OR_RETURN(const std::filesystem::path path,
                         WriteTensors("four_bit", "",
                                      absl::StrCat("w.quant_state.bitsandbytes__nf4 U8 ",
                                                   state.size(), "\n", Part(input, 1)),
                                      state));
  const auto file = std::make_shared<File>(File::Open(path).value());
  ZEROD_ASSIGN_OR_RETURN(const std::vector<StoredTensor> stored, ReadSafetensorsHeader(*file));
  std::map<std::string, TensorInFile> tensors;
  for (const StoredTensor& tensor : stored) tensors[tensor.name] = {file, tensor};
  const absl::StatusOr<std::optional<FourBitWeight>> taken = FourBitWeight::Take("w", tensors);
  ZEROD_RETURN_IF_ERROR(Verdict(taken.status()));
  if (!taken->has_value()) return absl::InvalidArgumentError("no weight");

  const FourBitWeight& weight = **taken;
  std::vector<float> whole(weight.original().numel());
  std::vector<float> pieces(whole.size());
  const int64_t cut = std::ssize(whole) / 3;
  Require(weight.Read(0, whole).ok() && weight.Read(0, std::span(pieces).first(cut)).ok() &&
              weight.Read(cut, std::span(pieces).subspan(cut)).ok(),
          "a weight that is accepted can be read");
  Require(AsBytes(std::span(whole)) == AsBytes(std::span(pieces)), "its pieces make the whole");
  Require(absl::IsOutOfRange(weight.Read(1, whole)), "nothing lies past its end");
  return absl::OkStatus();
}

// tokenizer.json and tokenizer_config.json.
std::vector<std::string> AddedTokenSeeds() {
  return {absl::StrCat(R"({"model": {"vocab": {"a": 0, "b": 1}},
      "added_tokens": [{"id": 2, "content": "<s>"}]})",
                       kNextPart, R"({"added_tokens_decoder": {"3": {"content": "<e>"}}})"),
          absl::StrCat(R"({"model": {"vocab": [["b", -1.5], ["a", 0]]}})", kNextPart, "{}")};
}

absl::Status RunAddedTokens(std::string_view input) {
  const std::string tokens[] = {"a", "<s>", "<new>"};
  std::map<std::string, std::string> files = {
      {"tokenizer.json", std::string(Part(input, 0))},
      {"tokenizer_config.json", std::string(Part(input, 1))}};
  const absl::StatusOr<std::set<int32_t>> ids = AddTokens(tokens, files);
  ZEROD_RETURN_IF_ERROR(Verdict(ids.status()));
  Require(*ids->begin() >= 0 && *ids->rbegin() < kMaxWidth, "an id is one that a model can have");
  Require(AddTokens(tokens, files) == ids, "tokens that are there keep their ids");
  return absl::OkStatus();
}

}  // namespace

const Target kPeftAdapter = {"peft_adapter", AdapterSeeds, RunAdapter};
const Target kFourBit = {"four_bit", FourBitSeeds, RunFourBit};
const Target kAddedTokens = {"added_tokens", AddedTokenSeeds, RunAddedTokens};

}  // namespace zerod::fuzz
