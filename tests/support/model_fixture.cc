#include "tests/support/model_fixture.h"

#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "storage/files.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using JsonObject = std::map<std::string, std::string>;

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

std::string ToJson(const JsonObject& object) {
  const auto format = [](std::string* out, const auto& member) {
    absl::StrAppend(out, "\"", member.first, "\": ", member.second);
  };
  return absl::StrCat("{", absl::StrJoin(object, ", ", format), "}");
}

std::string ByteTokenizerJson() {
  JsonObject vocab;
  int stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocab[absl::StrFormat("\\u%04x", visible ? byte : stand_in++)] = absl::StrCat(byte);
  }
  return absl::StrCat(R"({"version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
    "model": {"type": "BPE", "merges": [], "vocab": )",
                      ToJson(vocab), "}}");
}

void WriteWeights(const ModelFixture& model, std::span<const ParameterSpec> parameters,
                  const fs::path& path) {
  std::vector<StoredTensor> tensors;
  for (const ParameterSpec& parameter : parameters) {
    tensors.push_back({parameter.name, model.dtype, parameter.shape});
  }
  fs::remove(path);
  File file = File::Create(path).value();
  Check(file.Append(EncodeSafetensorsHeader(tensors)));
  for (size_t i = 0; i < parameters.size(); ++i) {
    std::vector<float> values(parameters[i].numel());
    model.fill(parameters[i], values);
    Check(AppendFloats(file, tensors[i], values));
  }
}

}  // namespace

void FillPseudoRandom(const ParameterSpec& parameter, std::span<float> values) {
  std::seed_seq seed(parameter.name.begin(), parameter.name.end());
  std::mt19937 random(seed);
  for (float& value : values) {
    value = parameter.init_mean + 0.2 * (static_cast<double>(random()) * 0x1p-32 - 0.5);
  }
}

ModelFixture ModelFixture::Gpt2() {
  return {.config = {{"model_type", R"("gpt2")"},
                     {"architectures", R"(["GPT2LMHeadModel"])"},
                     {"vocab_size", "257"},
                     {"n_positions", "64"},
                     {"n_embd", "32"},
                     {"n_layer", "2"},
                     {"n_head", "4"},
                     {"embd_pdrop", "0.0"},
                     {"attn_pdrop", "0.0"},
                     {"resid_pdrop", "0.0"},
                     {"bos_token_id", "256"},
                     {"eos_token_id", "256"}}};
}

ModelFixture ModelFixture::Llama() {
  return {.config = {{"model_type", R"("llama")"},
                     {"architectures", R"(["LlamaForCausalLM"])"},
                     {"vocab_size", "257"},
                     {"max_position_embeddings", "64"},
                     {"hidden_size", "32"},
                     {"intermediate_size", "88"},
                     {"num_hidden_layers", "2"},
                     {"num_attention_heads", "4"},
                     {"num_key_value_heads", "2"},
                     {"tie_word_embeddings", "false"},
                     {"bos_token_id", "256"},
                     {"eos_token_id", "256"}}};
}

std::string ModelFixture::ConfigJson() const { return ToJson(config); }

ModelSpec ModelFixture::Spec() const { return ParseModelSpec(ConfigJson()).value(); }

fs::path ModelFixture::Write(const fs::path& dir) const {
  Check(WriteFileAtomically(dir / "config.json", ConfigJson()));
  if (tokenizer) Check(WriteFileAtomically(dir / "tokenizer.json", ByteTokenizerJson()));
  if (files == 0) return dir;

  const std::vector<ParameterSpec> parameters = ListParameters(Spec());
  if (files == 1) {
    WriteWeights(*this, parameters, dir / "model.safetensors");
    return dir;
  }
  JsonObject weight_map;
  for (int i = 0; i < files; ++i) {
    const std::string name = absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, files);
    const std::span<const ParameterSpec> part(
        parameters.begin() + std::ssize(parameters) * i / files,
        parameters.begin() + std::ssize(parameters) * (i + 1) / files);
    WriteWeights(*this, part, dir / name);
    for (const ParameterSpec& parameter : part) weight_map[parameter.name] = '"' + name + '"';
  }
  Check(WriteFileAtomically(dir / "model.safetensors.index.json",
                            ToJson({{"metadata", "{}"}, {"weight_map", ToJson(weight_map)}})));
  return dir;
}

}  // namespace zerod
