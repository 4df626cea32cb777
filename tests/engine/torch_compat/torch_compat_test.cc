// What the engine assumes of LibTorch's private parts. On a new release, look here first.

#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <string>
#include <vector>

#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/dispatch_keys.h"
#include "engine/torch_compat/hidden_parameter.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/torch_compat/skip_init.h"
#include "tests/engine/support/ranks.h"

namespace zerod {
namespace {

TEST(TorchCompat, LeavesTheKeysOfPyTorchsFeaturesAloneAndRefusesAKeyThatIsTaken) {
  const auto is_taken = [](c10::DispatchKey key) {
    return c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key);
  };
  const bool fake = is_taken(c10::DispatchKey::Fake);
  Hide(at::ones(1));
  SetSkipsInit(false);
  EXPECT_EQ(is_taken(c10::DispatchKey::Fake), fake);
  EXPECT_FALSE(is_taken(c10::DispatchKey::DeferredInit));
  EXPECT_TRUE(Throws([] { ClaimDispatchKey(kHiddenKey, torch::CppFunction::makeFallthrough()); },
                     {"another library"}));
}

TEST(TorchCompat, AHiddenParameterRefusesOperationsUntilItIsShown) {
  const at::Tensor parameter = at::ones(3).requires_grad_();
  SetTensorName(parameter, "gain");
  Hide(parameter);
  EXPECT_EQ(parameter.numel(), 3);
  EXPECT_TRUE(Throws([&] { parameter.exp(); }, {"aten::exp", "the parameter gain"}));
  Show(parameter);
  EXPECT_EQ(parameter.sum().item<float>(), 3);
}

TEST(TorchCompat, AViewOfALockedStorageThrowsAndThenSeesTheNextBuffer) {
  const at::Tensor parameter = at::empty(2);
  const c10::Storage storage = EmptyStorage(at::kCPU);
  PointAt(parameter, storage, at::kFloat, parameter.sizes(), 1);
  Lock(storage, "a unit");
  EXPECT_TRUE(Throws([&] { parameter.const_data_ptr(); }, {"a unit are sharded"}));
  const at::Tensor buffer = at::arange(3.0);
  Unlock(storage, buffer);
  EXPECT_TRUE(Near(parameter, at::tensor({1.0, 2.0}), 0));
}

TEST(TorchCompat, SkippingInitSparesParametersOnly) {
  const at::Tensor parameter = at::ones(2).requires_grad_();
  const at::Tensor buffer = at::ones(2);
  const at::NoGradGuard no_grad;
  SetSkipsInit(true);
  parameter.zero_();
  buffer.zero_();
  SetSkipsInit(false);
  EXPECT_EQ(parameter.sum().item<float>(), 2);
  EXPECT_EQ(buffer.sum().item<float>(), 0);
}

TEST(TorchCompat, BackwardCallsOurHooksAndOurAccumulatorInOrder) {
  struct Accumulator : AccumulateGrad {
    Accumulator(const at::Tensor& parameter, std::string& log)
        : AccumulateGrad(parameter), log(log) {}
    torch::autograd::variable_list apply(torch::autograd::variable_list&&) override {
      log += "accumulate ";
      return {};
    }
    std::string& log;
  };
  std::string log;
  const at::Tensor parameter = at::ones(1).requires_grad_();
  const NodePtr accumulator = MakeNode<Accumulator>(parameter, log);
  SetGradAccumulator(parameter, accumulator);
  EXPECT_EQ(FindGradAccumulator(parameter).get(), accumulator.get());

  const uint64_t first = NextNodeNumber();
  const at::Tensor loss = parameter.exp();
  EXPECT_EQ(loss.grad_fn()->sequence_nr(), first);
  CallBeforeNode(*loss.grad_fn(), [&] {
    EXPECT_TRUE(InBackward());
    EXPECT_NE(BackwardCanNest(), BackwardWantsSomeInputs());
    log += BackwardWantsSomeInputs() ? "grad " : "backward ";
    CallAfterBackward([&] { log += "end "; });
  });
  loss.backward({}, /*retain_graph=*/true);
  torch::autograd::grad({loss}, {parameter});
  EXPECT_EQ(log, "backward accumulate end grad end ");
  EXPECT_FALSE(parameter.grad().defined());
  EXPECT_FALSE(InBackward());
}

TEST(TorchCompat, BackwardKnowsTheNodeThatItRuns) {
  const at::Tensor loss = at::ones(1).requires_grad_().exp();
  std::optional<uint64_t> running;
  CallBeforeNode(*loss.grad_fn(), [&] { running = RunningNodeNumber(); });
  BackwardOnThisThread(loss, at::ones(1), /*retain_graph=*/false);
  EXPECT_EQ(running, loss.grad_fn()->sequence_nr());
  EXPECT_EQ(RunningNodeNumber(), std::nullopt);
}

// tests/python/ has the case in which it is.
TEST(TorchCompat, NeitherNoGradNorInferenceIsAFunctionsForward) {
  const at::NoGradGuard no_grad;
  EXPECT_FALSE(InFunctionForward());
  const c10::InferenceMode inference;
  EXPECT_FALSE(InFunctionForward());
}

TEST(TorchCompat, AGraphRefusesWeightsWhoseVersionWasBumped) {
  const at::Tensor parameter = at::ones(1).requires_grad_();
  const at::Tensor loss = parameter * parameter;
  BumpVersion(parameter);
  EXPECT_TRUE(Throws([&] { loss.backward(); }, {"inplace"}));
}

TEST(TorchCompat, PlainOpsAreFreeOfAutocastAndAutograd) {
  const at::Tensor matrix = at::ones({2, 2}).requires_grad_();
  at::autocast::set_autocast_enabled(at::kCPU, true);
  EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kBFloat16);
  {
    const PlainOps plain;
    EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kFloat);
    EXPECT_FALSE(matrix.mm(matrix).requires_grad());
  }
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

}  // namespace
}  // namespace zerod
