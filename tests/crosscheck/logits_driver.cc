// logits_driver DIR...: for each model folder, reads examples from its examples.txt, a line of
// token ids each, runs them as one micro-batch, and writes their fp32 logits to its logits.bin.

#include <ATen/ATen.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "engine/check.h"
#include "models/hf/model_folder.h"
#include "models/lm/causal_lm.h"
#include "storage/files.h"
#include "zerod/construction.h"

namespace zerod {
namespace {

std::span<float> Floats(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<size_t>(tensor.numel())};
}

void WriteLogits(const std::filesystem::path& dir) {
  const ModelSpec spec = ValueOrThrow(ReadModelSpec(dir));
  const ModelWeights weights = ValueOrThrow(ModelWeights::Open(dir, spec));
  const std::shared_ptr<CausalLm> model = [&] {
    const EmptyScope empty;
    return std::make_shared<CausalLm>(spec, ModelOptions{});
  }();
  for (const auto& item : model->named_parameters()) {
    ThrowIfError(weights.Read(item.key(), 0, Floats(item.value())));
  }
  std::vector<int64_t> ids;
  Examples examples;
  std::ifstream lines(dir / "examples.txt");
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    examples.lengths.push_back(0);
    for (int64_t id = 0; words >> id; ++examples.lengths.back()) ids.push_back(id);
  }
  const at::NoGradGuard no_gradients;
  model->eval();
  const at::Tensor logits = model->Logits(at::tensor(ids), examples);
  ThrowIfError(WriteFileAtomically(dir / "logits.bin", AsBytes(Floats(logits))));
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) zerod::WriteLogits(argv[i]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
