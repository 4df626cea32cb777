// Writes tiny Hugging Face model folders. Failures throw.
//
//   ModelFixture model = ModelFixture::Llama();
//   model.config["tie_word_embeddings"] = "true";
//   model.files = 3;
//   model.Write(dir / "model");

#ifndef ZEROD_TESTS_SUPPORT_MODEL_FIXTURE_H_
#define ZEROD_TESTS_SUPPORT_MODEL_FIXTURE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "models/spec/model_spec.h"

namespace zerod {

// Values that depend only on the parameter's name and the index. None is constant, not even a bias
// or a norm's weight, so a parameter that is misplaced changes the loss.
void FillPseudoRandom(const ParameterSpec& parameter, std::span<float> values);

struct ModelFixture {
  // Both have 2 layers of width 32, 4 heads, 64 positions, no dropout and a vocabulary of 257, the
  // last being the end of text.
  static ModelFixture Gpt2();   // A tied head.
  static ModelFixture Llama();  // 2 key-value heads, and an untied head.

  std::map<std::string, std::string> config;  // config.json: each key's value, as JSON text.
  // Called once for each parameter.
  std::function<void(const ParameterSpec&, std::span<float>)> fill = FillPseudoRandom;
  int files = 1;  // Of weights: 0 writes none, and more than 1 also writes an index.
  std::string dtype = "F32";
  bool tokenizer = true;  // One whose id for each byte is its value.

  std::string ConfigJson() const;
  ModelSpec Spec() const;
  // Creates `dir`, and returns it.
  std::filesystem::path Write(const std::filesystem::path& dir) const;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_MODEL_FIXTURE_H_
