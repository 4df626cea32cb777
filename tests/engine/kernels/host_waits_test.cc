// The operations that would make the host wait for a GPU are the same ones that it runs on a CPU.

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>

#include <memory>
#include <set>
#include <string>

#include "models/lm/causal_lm.h"
#include "tests/engine/support/ranks.h"

namespace zerod {
namespace {

std::set<std::string> operations;

// Those that read a number, or whose result's size depends on one.
const std::set<std::string> kWaiting = {
    "aten::item",     "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::_unique",
    "aten::_unique2", "aten::masked_select",       "aten::bincount"};

TEST(Models, ReadNoResultOnTheHostInForwardOrBackward) {
  RunProcesses(1, [](int) {
    at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          operations.insert(call.name());
          return nullptr;
        }));
    for (const char* config :
         {R"({"model_type": "gpt2", "vocab_size": 37, "n_embd": 16, "n_layer": 1, "n_head": 2,
              "n_positions": 9, "attn_pdrop": 0})",
          R"({"model_type": "mistral", "vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1,
              "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 8,
              "sliding_window": 4})"}) {
      for (const ModelOptions& options : {ModelOptions(), ModelOptions{true, Fp8Options()}}) {
        const std::shared_ptr<CausalLm> model =
            std::make_shared<CausalLm>(ParseModelSpec(config).value(), options);
        for (const at::Tensor& parameter : model->parameters()) parameter.detach().normal_();
        const at::Tensor ids = at::randint(37, {12}, at::kLong);
        const at::Tensor targets = ids - 5;
        operations.clear();
        model->forward(ids, targets, {{9, 3}}).backward();
        EXPECT_THAT(operations, testing::Contains("torch::autograd::AccumulateGrad"));
        EXPECT_THAT(operations, testing::Each(testing::Not(testing::AnyOfArray(kWaiting))));
      }
    }
  });
}

}  // namespace
}  // namespace zerod
