// What a steady step asks of a GPU and of the network, for Llama 3.2 1B's shape in bf16, on 8,192
// packed tokens a rank. These are counts, and say nothing certain of speed.

#include <ATen/ATen.h>
#include <torch/nn/modules/container/sequential.h>

#include <algorithm>
#include <iostream>
#include <string>

#include "absl/strings/strip.h"
#include "core/shard_layout.h"
#include "engine/comm/communicator.h"
#include "engine/zero/step_authority.h"
#include "models/lm/causal_lm.h"
#include "tests/engine/count/counter.h"
#include "tests/engine/support/ranks.h"
#include "zerod/zerod.h"

namespace zerod {
namespace {

constexpr int64_t kTokens = 8192;
// The bytes of a hidden, a key and an MLP activation.
constexpr int64_t kH = kTokens * 2048 * 2;
constexpr int64_t kK = kTokens * 512 * 2;
constexpr int64_t kI = kTokens * 8192 * 2;

struct ApplyingCoordinator : StepAuthority {
  Resumes Enlist(std::string_view) override { return Resumes::kNothing; }
  void OnCreated(EngineState&) override {}
  StepDecision Decide(const StepReport& report) override {
    return {.lr = 0.01, .next = {.step = report.step, .applied = report.step}};
  }
  void OnStepEnded(EngineState&) override {}
};

struct CountedJob {
  int ranks = 1;
  int stage = 2;
  int shard_size = -1;
  int layers = 16;
  bool tied = true;
};

std::string ConfigOf(const CountedJob& job) {
  return c10::str(R"({"bf16": {"enabled": true}, "optimizer": {"type": "AdamW", "params": )",
                  R"({"weight_decay": 0.1}}, "train_micro_batch_size_per_gpu": 4, )",
                  R"("zero_optimization": {"stage": )", job.stage, R"(, "mics_shard_size": )",
                  job.shard_size, "}}");
}

// It has had one step.
class CountedTraining {
 public:
  explicit CountedTraining(const CountedJob& job) : engine(MakeEngine(job)) { Step(); }

  void ForwardAndBackward() {
    const at::Tensor ids = at::arange(kTokens);
    engine.Backward(engine.Forward(ids, ids, Examples{{2000, 48, 4096, 1500, 548}}), kTokens);
  }
  void Step() {
    ForwardAndBackward();
    engine.Step();
  }
  std::vector<Timeline::Event> TraceStep() {
    Timeline& timeline = engine.world().communicator().timeline();
    timeline.Enable();
    Step();
    return timeline.Take();
  }

  Engine<CausalLm> engine;

 private:
  static Engine<CausalLm> MakeEngine(const CountedJob& job) {
    const std::string config = c10::str(
        R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": )",
        R"(8192, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": )",
        job.layers, R"(, "tie_word_embeddings": )", job.tied ? "true}" : "false}");
    const World world = CountedWorld(job.ranks);
    const std::shared_ptr<CausalLm> model = [&] {
      const ShardedScope sharded(world);
      const EmptyScope empty;
      return std::make_shared<CausalLm>(ParseModelSpec(config).value(), ModelOptions());
    }();
    return {model,
            world,
            ConfigOf(job),
            {.groups = {ParametersWithoutDecay(*model)},
             .initializer = [](const auto&...) {},
             .coordinator = std::make_shared<ApplyingCoordinator>(),
             .overlap_gather = true}};
  }
};

void Counting(const std::function<void()>& body) {
  RunProcesses(1, [&](int) {
    InstallCounter();
    body();
  });
}

TEST(Count, ALlamaBlockIsFused) {
  Counting([] {
    const auto count = [](int layers) {
      CountedTraining training({.layers = layers});
      return CountOf([&] { training.ForwardAndBackward(); });
    };
    const Count two = count(2);
    const Count three = count(3);
    const int64_t bytes = three.bytes - two.bytes;
    std::cout << three.launches - two.launches << " launches, and "
              << static_cast<double>(bytes - 6 * kK - 9 * kI) / kH << "H + 6K + 9I bytes\n";
    EXPECT_LE(three.launches - two.launches, 29);
    EXPECT_LE(bytes, 22 * kH + 4 * kK + 9 * kI);
    EXPECT_GE(bytes, 20 * kH + 6 * kK + 9 * kI) << "the count has missed a pass";
  });
}

// Bytes are in units of 10^8. Lower a figure when a change lowers the count.
TEST(Count, OfAStepHasNotRisen) {
  const std::pair<CountedJob, Count> ceilings[] = {
      {{1, 2}, {579, 730, 1, 0, 0, 0}},      {{8, 2}, {583, 443, 1, 164, 120, 6}},
      {{8, 3}, {618, 456, 1, 187, 171, 6}},  {{256, 2}, {613, 435, 1, 34, 108, 6}},
      {{256, 3}, {633, 436, 1, 51, 159, 6}}, {{256, 3, 8}, {638, 409, 1, 1501, 279, 6}},
  };
  Counting([&] {
    for (const auto& [job, most] : ceilings) {
      CountedTraining training(job);
      Count count = CountOf([&] { training.Step(); });
      count.bytes = DivideUp(count.bytes, 100'000'000);
      std::cout << job.ranks << " ranks, stage " << job.stage << ", shard size " << job.shard_size
                << ":";
      for (const auto member :
           {&Count::launches, &Count::bytes, &Count::host_waits, &Count::transfers,
            &Count::agreement_messages, &Count::other_messages}) {
        std::cout << ' ' << count.*member;
        EXPECT_LE(count.*member, most.*member);
      }
      std::cout << '\n';
    }
  });
}

TEST(Count, AgreementTakesNoMoreMessagesAmongMoreRanks) {
  Counting([] {
    for (const int stage : {2, 3}) {
      const auto messages = [&](int ranks) {
        CountedTraining training({.ranks = ranks, .stage = stage, .layers = 2});
        return CountOf([&] { training.Step(); }).agreement_messages;
      };
      const int64_t few = messages(8);
      EXPECT_GT(few, 0);
      EXPECT_LE(messages(256), few);
    }
  });
}

TEST(Count, AtStage2AGatherIsWaitedForInsideItsUnit) {
  Counting([] {
    const std::vector<Timeline::Event> events =
        CountedTraining({.ranks = 8, .layers = 3, .tied = false}).TraceStep();
    int waits = 0;
    for (const Timeline::Event& wait : events) {
      std::string_view unit = wait.name;
      if (!absl::ConsumePrefix(&unit, "wait to gather the weights of ")) continue;
      ++waits;
      unit = unit.substr(0, unit.find(" in engine"));
      EXPECT_TRUE(std::ranges::any_of(events, [&](const Timeline::Event& span) {
        return span.name == (unit == "the root unit" ? "forward" : unit) &&
               span.begin <= wait.begin && wait.end <= span.end;
      })) << wait.name;
    }
    EXPECT_EQ(waits, 6);
  });
}

TEST(Count, AtStage3AnUntiedOutputLayerIsGatheredOnce) {
  Counting([] {
    const std::vector<Timeline::Event> events =
        CountedTraining({.ranks = 8, .stage = 3, .layers = 2, .tied = false}).TraceStep();
    EXPECT_EQ(std::ranges::count(events, "gather the weights of lm_head in engine 1",
                                 &Timeline::Event::name),
              1);
  });
}

TEST(Count, AnFp8LayerTakesNineLaunches) {
  Counting([] {
    // Its input needs a gradient too, and it has a history.
    const auto launches = [](int layers) {
      torch::nn::Sequential model;
      for (int i = 0; i < layers; ++i) {
        const Fp8Linear layer(torch::nn::LinearOptions(256, 256).bias(false));
        model->push_back(layer);
      }
      const World world = CountedWorld(1);
      Engine engine(model, world, ConfigOf({}),
                    {.coordinator = std::make_shared<ApplyingCoordinator>()});
      const at::Tensor x = at::empty({64, 256}, at::device(world.device()).dtype(at::kBFloat16));
      const auto step = [&] {
        engine.Backward(engine.Forward(x).select(0, 0).select(0, 0));
        engine.Step();
      };
      step();
      for (const at::Tensor& history : model->buffers()) history.fill_(1);
      return CountOf(step).launches;
    };
    EXPECT_EQ(launches(3) - launches(2), 9);
  });
}

}  // namespace
}  // namespace zerod
