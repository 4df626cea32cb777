// Small built-in models, trained for a few steps in every way that must not change the result.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "models/lm/causal_lm.h"
#include "models/lm/random_weights.h"
#include "worker/selftest/check.h"
#include "zerod/construction.h"
#include "zerod/engine.h"

namespace zerod::selftest {
namespace {

constexpr int64_t kSteps = 3;
constexpr const char* kFamilies[] = {"gpt2", "llama"};

struct Recipe {
  int stage = 0;
  std::string precision = "bf16";  // fp8 is bf16 with FP8 layers.
  bool offload = false;
  bool recompute = false;
  bool reproducible = true;  // With dropout, which other runs could not share.

  std::string Name() const {
    return c10::str("stage ", stage, " in ", precision, offload ? " with offload" : "",
                    recompute ? " with recomputation" : "");
  }
};

struct Trained {
  at::Tensor losses;
  at::Tensor norms;
  std::map<std::string, at::Tensor> weights;
};

ModelSpec SmallModel(const std::string& family, bool dropout) {
  ModelSpec spec = ValueOrThrow(ParseModelSpec(
      family == "gpt2"
          ? R"({"model_type": "gpt2", "vocab_size": 211, "n_positions": 64, "n_embd": 64,
                "n_head": 2, "n_layer": 2})"
          : R"({"model_type": "llama", "vocab_size": 211, "hidden_size": 64,
                "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
                "num_key_value_heads": 1, "tie_word_embeddings": false})"));
  if (!dropout) spec.embedding_dropout = spec.attention_dropout = spec.residual_dropout = 0;
  return spec;
}

std::string Config(const Recipe& recipe, int64_t micro_batches) {
  nlohmann::json config = nlohmann::json::parse(R"({
      "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1,
      "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}}})");
  config["train_batch_size"] = micro_batches;
  config["zerod"] = {{"reproducible", recipe.reproducible}};
  if (recipe.precision == "fp16") {
    config["fp16"] = {{"enabled", true}, {"initial_scale_power", 8}};
  } else if (recipe.precision != "fp32") {
    config["bf16"]["enabled"] = true;
  }
  nlohmann::json& zero = config["zero_optimization"];
  zero = {{"stage", recipe.stage}, {"stage3_param_persistence_threshold", 64}};
  if (recipe.offload) zero["offload_optimizer"]["device"] = "cpu";
  if (recipe.offload && recipe.stage == 3) zero["offload_param"]["device"] = "cpu";
  return config.dump();
}

Trained Train(const World& world, const std::string& family, const Recipe& recipe,
              int64_t micro_batches) {
  const ModelSpec spec = SmallModel(family, /*dropout=*/recipe.reproducible);
  ModelOptions options{.recompute = recipe.recompute};
  if (recipe.precision == "fp8") options.fp8.emplace();
  const std::shared_ptr<CausalLm> model = [&] {
    const ShardedScope sharded(world);
    const EmptyScope empty;
    return std::make_shared<CausalLm>(spec, options);
  }();
  Engine<CausalLm> engine(
      model, world, Config(recipe, micro_batches),
      {.groups = {ParametersWithoutDecay(*model)}, .initializer = RandomWeights(spec, 1)});

  // A micro-batch is two examples. Only some tokens occur, so there is something to learn.
  const Examples examples{{37, 27}};
  constexpr int64_t kTokens = 64;
  const at::Tensor tokens = at::randint(20, {kSteps, micro_batches, kTokens + 1},
                                        at::make_generator<at::CPUGeneratorImpl>(1), at::kLong);
  Trained trained{at::empty(kSteps, at::kDouble), at::empty(kSteps, at::kDouble)};
  for (int64_t step = 0; step < kSteps; ++step) {
    for (int64_t micro_step = 0; micro_step < engine.rounds_per_step(); ++micro_step) {
      const at::Tensor row = tokens[step][engine.micro_batch().value_or(0)];
      engine.Backward(engine.Forward(row.slice(0, 0, -1), row.slice(0, 1), examples),
                      micro_batches * kTokens);
    }
    const StepResult result = engine.Step().value_or(StepResult{.skipped = true});
    ZEROD_REQUIRE(!result.skipped, family, ": step ", step + 1,
                  " was skipped: ", result.skip_reason);
    trained.losses[step] = result.loss;
    trained.norms[step] = result.grad_norm;
  }
  for (const auto& item : model->named_parameters()) {
    trained.weights[item.key()] = engine.GetParameter(item.value()).cpu();
  }
  return trained;
}

// Compares the world's training with that of each rank alone, at stage 0.
class Comparer {
 public:
  // The micro-batches do not divide among the ranks.
  explicit Comparer(const World& world) : world_(world), micro_batches_(world.size() + 1) {}

  void RequireClose(const Recipe& recipe, Findings& findings) {
    for (const char* family : kFamilies) {
      findings.SetCase(family);
      const Trained& expected =
          Alone(at::kCPU, family, {.precision = "fp32", .reproducible = false});
      const Trained actual = Train(world_, family, recipe, micro_batches_);
      // The losses are near 5, and each step takes more than ten times this tolerance off them.
      findings.Near("the losses", actual.losses, expected.losses, 1e-3);
      findings.Near("the gradients' norms", actual.norms, expected.norms, 2e-2);
      findings.Require((actual.losses.diff() < 0).all().item<bool>(), "the loss does not fall");
    }
  }

  void RequireSame(const Recipe& recipe, Findings& findings) {
    const std::vector<std::string> kinds =
        world_.communicator().GatherStrings("compare devices", KindOfDevice());
    if (std::ranges::count(kinds, kinds.front()) != world_.size()) {
      findings.Skip("the GPUs are not all of one kind");
      return;
    }
    MakeDeterministic(world_.device());
    for (const char* family : kFamilies) {
      findings.SetCase(family);
      const Trained& expected = Alone(world_.device(), family, {.precision = recipe.precision});
      const Trained actual = Train(world_, family, recipe, micro_batches_);
      findings.Equal("the losses", actual.losses, expected.losses);
      findings.Equal("the gradients' norms", actual.norms, expected.norms);
      for (const auto& [name, weight] : expected.weights) {
        findings.Equal(name, actual.weights.at(name), weight);
      }
    }
  }

 private:
  std::string KindOfDevice() const {
    return world_.device().is_cpu() ? "cpu" : ListGpus().gpus.at(world_.device().index()).name;
  }

  const Trained& Alone(at::Device device, const std::string& family, const Recipe& recipe) {
    const std::string key = c10::str(device, family, recipe.Name(), recipe.reproducible);
    if (!alone_.contains(key)) {
      alone_[key] = Train({Connect({}, {.device = device}), 0}, family, recipe, micro_batches_);
    }
    return alone_[key];
  }

  World world_;
  int64_t micro_batches_;
  std::map<std::string, Trained> alone_;
};

}  // namespace

std::vector<Check> TrainingChecks(const World& world) {
  const auto comparer = std::make_shared<Comparer>(world);
  const Recipe fastest[] = {{.stage = 2, .reproducible = false},
                            {.stage = 3, .reproducible = false}};
  const Recipe reproducible[] = {{.stage = 0},
                                 {.stage = 1},
                                 {.stage = 2},
                                 {.stage = 3},
                                 {.stage = 2, .offload = true},
                                 {.stage = 3, .offload = true},
                                 {.stage = 3, .recompute = true},
                                 {.stage = 3, .precision = "fp32"},
                                 {.stage = 3, .precision = "fp16"},
                                 {.stage = 3, .precision = "fp8"}};
  std::vector<Check> checks;
  for (const Recipe& recipe : fastest) {
    checks.push_back({recipe.Name() + " is close to fp32 on a CPU",
                      [=](Findings& findings) { comparer->RequireClose(recipe, findings); }});
  }
  for (const Recipe& recipe : reproducible) {
    checks.push_back({recipe.Name() + " has the bits of one rank",
                      [=](Findings& findings) { comparer->RequireSame(recipe, findings); }});
  }
  return checks;
}

}  // namespace zerod::selftest
