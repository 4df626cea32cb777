// The engine trains as a plain loop does.

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim.h>

#include <random>
#include <thread>

#include "engine/comm/communicator.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

void ExpectPlainTraining(const World& world, const ModelMaker& make, const Settings& base = {},
                         int steps = 4) {
  const History expected = TrainPlainly(make, base, steps);
  for (const Settings& settings : EveryLayout(base)) {
    SCOPED_TRACE(settings);
    ExpectSame(Train(world, make, settings, steps), expected, 1e-5);
  }
}

TEST(Engine, MatchesAPlainLoopInEveryLayoutOnAnyNumberOfRanks) {
  for (const int size : {1, 2, 3}) {
    RunOnRanks(size, [](const World& world) {
      EXPECT_GT(TrainPlainly(Maker<Stack>(), {}, 1).norms[0], Settings().clipping);
      ExpectPlainTraining(world, Maker<Stack>());
      ExpectPlainTraining(world, Maker<Stack>(),
                          {.micro_batches = 1, .persistence_threshold = 400});
    });
  }
}

TEST(Engine, GathersNothingAheadWithPrefetchOffAndStillMatchesAPlainLoop) {
  RunOnRanks(2, [](const World& world) {
    for (const int prefetch : {0, 1000}) {
      std::string config = Settings{.stage = 3}.Json();
      config.insert(config.find("\"stage\""),
                    c10::str(R"("stage3_prefetch_bucket_size": )", prefetch, ", "));
      Engine engine(Maker<Stack>()(), world, config);
      ExpectSame(Train(engine, 3), TrainPlainly(Maker<Stack>(), {}, 3), 1e-5);
      const auto begun = [&] { return world.communicator().progress().collectives; };
      const int64_t before = begun();
      engine.Run([&] {
        EXPECT_EQ(begun() - before, prefetch == 0 ? 1 : 2) << "the root, and the first block";
        return at::zeros(1);
      });
    }
  });
}

struct Delayed : Stack {
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    at::Tensor hidden = in(x);
    for (const auto& block : blocks) {
      hidden = block->forward(hidden);
      if (micro_batch != 2) continue;
      Pause();
      hidden.register_hook([this](const at::Tensor&) { Pause(); });
    }
    return out(hidden);
  }
  void Pause() { std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000)); }

  std::minstd_rand random{1};  // NOLINT(bugprone-random-generator-seed): a test repeats.
};

TEST(Engine, StagesAgreeWhenOneOfFourRanksIsDelayedAtRandom) {
  RunOnRanks(4, [](const World& world) {
    const History expected = TrainPlainly(Maker<Stack>(), {}, 20);
    for (const int stage : {0, 1, 2, 3}) {
      ExpectSame(Train(world, Maker<Delayed>(), {.stage = stage}, 20), expected, 1e-5);
    }
  });
}

TEST(Engine, ReproducibleBitsDependOnNeitherLayoutNorRanks) {
  for (const std::string& precision : {Settings().precision, {kBf16}, {kFp16}}) {
    RunOnRanks(3, [&](const World& world) {
      const Settings base{.precision = precision, .micro_batches = 5, .reproducible = true};
      const History expected = Train(World::FromEnvironment(), Maker<Stack>(0.3), base, 3);
      EXPECT_NE(expected.losses, Train(world, Maker<Stack>(0.0), base, 3).losses);
      for (Settings settings : EveryLayout(base)) {
        settings.persistence_threshold = settings.offload_param ? 0 : 400;
        SCOPED_TRACE(settings);
        ExpectSame(Train(world, Maker<Stack>(0.3), settings, 3), expected, 0);
      }
    });
  }
}

TEST(Engine, EvaluatingBetweenStepsChangesNoBit) {
  RunOnRanks(2, [](const World& world) {
    const Settings settings{.stage = 3, .reproducible = true};
    Engine engine(Maker<Stack>(0.3)(), world, settings.Json());
    History last;
    for (int step = 0; step < 3; ++step) {
      {
        const c10::InferenceMode inference;
        EXPECT_TRUE(engine.Forward(MakeBatch(9, 9).x, 0).isfinite().all().item<bool>());
      }
      last = Train(engine, 1);
    }
    EXPECT_EQ(last.losses[0], Train(world, Maker<Stack>(0.3), settings, 3).losses[2]);
  });
}

TEST(Engine, FusedOptimizersMatchLibTorchs) {
  using Case = std::pair<const char*, PlainOptimizer>;
  const auto sgd = [](const optim::SGDOptions& options) {
    return [=](Model& model) { return std::make_unique<optim::SGD>(model.parameters(), options); };
  };
  const std::vector<Case> cases = {
      {R"({"type": "Adam", "params": {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-3,
           "weight_decay": 0.1, "adam_w_mode": false}})",
       [](Model& model) {
         return std::make_unique<optim::Adam>(
             model.parameters(),
             optim::AdamOptions(0.01).betas({0.8, 0.9}).eps(1e-3).weight_decay(0.1));
       }},
      {R"({"type": "SGD", "params": {"lr": 0.5}})", sgd(0.5)},
      {R"({"type": "SGD", "params": {"lr": 0.5, "momentum": 0.9, "dampening": 0.2}})",
       sgd(optim::SGDOptions(0.5).momentum(0.9).dampening(0.2))},
      {R"({"type": "SGD", "params": {"lr": 0.5, "momentum": 0.9, "nesterov": true,
           "weight_decay": 0.01}})",
       sgd(optim::SGDOptions(0.5).momentum(0.9).nesterov(true).weight_decay(0.01))}};
  RunOnRanks(2, [&](const World& world) {
    for (const auto& [json, make_optimizer] : cases) {
      SCOPED_TRACE(json);
      ExpectSame(Train(world, Maker<Stack>(), {.stage = 2, .optimizer = json}, 5),
                 TrainPlainly(Maker<Stack>(), {}, 5, make_optimizer), 1e-5);
    }
  });
}

template <typename Optimizer, typename Options>
void ExpectUsersOptimizer(const World& world, const Options& options) {
  const History expected = TrainPlainly(Maker<Stack>(), {}, 4, [&](Model& model) {
    return std::make_unique<Optimizer>(model.parameters(), options);
  });
  for (const Settings& settings : EveryLayout({.optimizer = ""})) {
    SCOPED_TRACE(settings);
    Engine engine(Maker<Stack>()(), world, settings.Json(), {.optimizer = [&](const auto& groups) {
                    return std::make_unique<Optimizer>(groups, options);
                  }});
    ExpectSame(Train(engine, 4), expected, 1e-5);
    for (const at::Tensor& piece : engine.optimizer()->param_groups()[0].params()) {
      EXPECT_FALSE(piece.grad().defined()) << "it would stay through the next backward";
    }
    engine.optimizer()->param_groups()[0].options().set_lr(0);
    ExpectSame({.weights = Train(engine, 1).weights}, {.weights = expected.weights}, 1e-5);
  }
}

TEST(Engine, RunsTheUsersOptimizerOnTheShards) {
  RunOnRanks(2, [](const World& world) {
    ExpectUsersOptimizer<optim::RMSprop>(world,
                                         optim::RMSpropOptions(1e-3).eps(1e-4).momentum(0.5));
    ExpectUsersOptimizer<optim::Adagrad>(world, optim::AdagradOptions(0.01).eps(1e-4));
  });
}

TEST(Engine, TheConfigsScheduleDrivesTheUsersOptimizer) {
  RunOnRanks(2, [](const World& world) {
    for (const char* scheduler :
         {R"("scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}})",
          R"("scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4,
              "warmup_max_lr": 0.2}})",
          R"("scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2,
              "total_num_steps": 6}})"}) {
      Settings settings{
          .stage = 2, .optimizer = R"({"type": "SGD", "params": {"lr": 0.5}})", .more = scheduler};
      const History expected = Train(world, Maker<Stack>(), settings, 6);
      settings.optimizer = "";
      Engine engine(Maker<Stack>()(), world, settings.Json(), {.optimizer = [](const auto& groups) {
                      return std::make_unique<optim::SGD>(groups, 0.5);
                    }});
      ExpectSame(Train(engine, 6), expected, 1e-6);
    }
  });
}

TEST(Engine, GroupsHaveTheirOwnRateAndDecay) {
  const auto with_rank = [](Model& model, int64_t rank) {
    std::vector<at::Tensor> parameters = model.parameters();
    std::erase_if(parameters, [&](const at::Tensor& p) { return p.dim() != rank; });
    return parameters;
  };
  RunOnRanks(2, [&](const World& world) {
    const History expected = TrainPlainly(Maker<Stack>(), {}, 4, [&](Model& model) {
      std::vector<optim::OptimizerParamGroup> groups = {with_rank(model, 1), with_rank(model, 2)};
      groups[0].set_options(
          std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(0.03).weight_decay(0)));
      return std::make_unique<optim::AdamW>(groups, optim::AdamWOptions(0.01).weight_decay(0.1));
    });
    for (const Settings& settings : EveryLayout()) {
      const std::shared_ptr<Model> model = Maker<Stack>()();
      Engine engine(model, world, settings.Json(),
                    {.groups = {{with_rank(*model, 1), /*lr_scale=*/3, /*weight_decay=*/0}}});
      ExpectSame(Train(engine, 4), expected, 1e-5);
    }
  });
}

struct Scale : nn::Module {
  explicit Scale(const at::Tensor& weight) : weight(register_parameter("weight", weight)) {}
  // Its second result is a view of its parameter.
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& x) {
    return {x.matmul(weight), weight[0]};
  }
  at::Tensor weight;
};

// Every awkward kind of parameter and unit at once.
struct Oddities : Model {
  Oddities() {
    frozen->up->weight.set_requires_grad(false);
    all_frozen->weight.set_requires_grad(false);
    all_frozen->bias.set_requires_grad(false);
  }

  at::Tensor forward(const at::Tensor& x, int64_t) override {
    const auto [first, row] = tied_a->forward(all_frozen->forward(x) + offset);
    at::Tensor hidden = twice->forward(frozen->forward(twice->forward(first + row)));
    hidden = nested->forward(hidden, 0).relu_() + empty.sum();
    hidden = sequence->forward(hidden.unsqueeze(0)).mul_(0.5).squeeze(0);
    return tied_b->forward(hidden).first + table(at::tensor({1, 1, 4}));
  }

  template <typename Impl, typename... Args>
  std::shared_ptr<Unit<Impl>> Add(const char* name, const Args&... args) {
    return register_module(name, MakeUnit<Impl>(args...));
  }

  // Not in the order of their use.
  std::shared_ptr<Unit<Stack>> nested = Add<Stack>("nested");
  std::shared_ptr<Unit<Scale>> tied_b = Add<Scale>("tied_b", at::randn({kWidth, kWidth}) / 5);
  std::shared_ptr<Unit<Scale>> tied_a = Add<Scale>("tied_a", tied_b->weight);
  std::shared_ptr<Unit<Residual>> unused = Add<Residual>("unused");
  std::shared_ptr<Unit<Residual>> twice = Add<Residual>("twice");
  std::shared_ptr<Unit<Residual>> frozen = Add<Residual>("frozen");
  std::shared_ptr<Unit<nn::LinearImpl>> all_frozen = Add<nn::LinearImpl>("all", kWidth, kWidth);
  nn::Sequential sequence = register_module(
      "sequence", nn::Sequential(MakeUnit<LinearImpl>(kWidth, 5), MakeUnit<LinearImpl>(5, kWidth)));
  nn::Embedding table = register_module("table", nn::Embedding(6, kWidth));
  at::Tensor empty = register_parameter("empty", at::empty({0, 3}));
  at::Tensor idle = register_parameter("idle", at::ones({}));
  at::Tensor offset = register_buffer("offset", at::randn(kWidth));
};

TEST(Engine, TakesFrozenUnusedSharedEmptyAndRepeatedParameters) {
  RunOnRanks(2, [](const World& world) { ExpectPlainTraining(world, Maker<Oddities>()); });
}

// LibTorch's own modules, with the tricks that they play on their weights.
struct Standard : Model {
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    const at::Tensor states = std::get<0>(lstm->forward(x.unsqueeze(1), std::nullopt));
    const at::Tensor attended = std::get<0>(attention->Run(
        [&] { return attention->MultiheadAttentionImpl::forward(states, states, states); }));
    return list[0]->as<Unit<nn::LinearImpl>>()->forward(cloned->forward(attended.squeeze(1)));
  }
  std::shared_ptr<Unit<nn::LSTMImpl>> lstm = register_module(
      "lstm", MakeUnit<nn::LSTMImpl>(nn::LSTMOptions(kWidth, kWidth).num_layers(2)));
  std::shared_ptr<Unit<nn::MultiheadAttentionImpl>> attention = register_module(
      "attention",
      MakeUnit<nn::MultiheadAttentionImpl>(nn::MultiheadAttentionOptions(kWidth, 4).bias(false)));
  nn::Sequential cloned = register_module(
      "cloned", std::dynamic_pointer_cast<nn::SequentialImpl>(
                    nn::Sequential(MakeUnit<nn::LinearImpl>(kWidth, kWidth))->clone()));
  nn::ModuleList list =
      register_module("list", nn::ModuleList(MakeUnit<nn::LinearImpl>(kWidth, kWidth)));
};

TEST(Engine, TakesLibTorchsRecurrentAttentionAndContainerModules) {
  const auto sgd = [](Model& model) { return std::make_unique<optim::SGD>(model.parameters(), 5); };
  RunOnRanks(2, [&](const World& world) {
    for (const int stage : {2, 3}) {
      const Settings settings{.stage = stage,
                              .optimizer = R"({"type": "SGD", "params": {"lr": 5}})"};
      ExpectSame(Train(world, Maker<Standard>(), settings, 3),
                 TrainPlainly(Maker<Standard>(), {}, 3, sgd), 1e-5);
    }
  });
}

struct Branches : Model {
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    return (micro_batch % 2 == 0 ? a : b)->forward(x);
  }
  std::shared_ptr<Unit<Residual>> a = register_module("a", MakeUnit<Residual>());
  std::shared_ptr<Unit<Residual>> b = register_module("b", MakeUnit<Residual>());
  std::shared_ptr<Unit<Residual>> c = register_module("c", MakeUnit<Residual>());
};

TEST(Engine, RanksMayTakeDifferentBranchesBelowStage3) {
  RunOnRanks(2, [](const World& world) {
    for (const int stage : {0, 1, 2}) {
      ExpectSame(Train(world, Maker<Branches>(), {.stage = stage}, 4),
                 TrainPlainly(Maker<Branches>(), {}, 4), 1e-5);
    }
  });
}

TEST(Engine, DifferentBranchesAtStage3FailEveryRankAndNameBothOperations) {
  RunOnRanks(2, [](const World& world) {
    EXPECT_TRUE(Throws([&] { Train(world, Maker<Branches>(), {.stage = 3}, 1); },
                       {"disagree", "rank 0 wants to", "rank 1 wants to", "the weights of "}));
  });
}

// Uses a unit's weight before the unit runs, so its gradient comes after the unit's. Of two ranks,
// both do so in the first micro-step, and one in the second.
struct Reaching : Stack {
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    return Stack::forward(micro_batch == 2 ? x : x * blocks[2]->down->bias, micro_batch);
  }
};

TEST(Engine, AWholeParameterMayBeUsedOutsideItsUnit) {
  RunOnRanks(2, [](const World& world) {
    ExpectPlainTraining(world, Maker<Reaching>(), {.persistence_threshold = kWidth});
  });
}

TEST(Engine, ForwardsMayRunAheadOfTheirBackwards) {
  RunOnRanks(2, [](const World& world) {
    for (const Settings& settings : EveryLayout()) {
      Engine engine(Maker<Stack>()(), world, settings.Json());
      std::vector<at::Tensor> losses;
      for (const int number : {world.rank(), world.rank() + 2}) {
        losses.push_back(Loss(engine.Forward(MakeBatch(0, number).x, 0), MakeBatch(0, number).y));
      }
      engine.Backward(losses[0]);
      EXPECT_FALSE(engine.Step());
      engine.Backward(losses[1]);
      const StepResult result = engine.Step().value();
      ExpectSame({{result.loss}, {result.grad_norm}, Weights(engine)},
                 TrainPlainly(Maker<Stack>(), {}, 1), 1e-5);
    }
  });
}

struct Sparse : Model {
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    return x * table(at::tensor({int64_t{1}, int64_t{1}, micro_batch}));
  }
  explicit Sparse(bool sparse)
      : table(register_module("table",
                              nn::Embedding(nn::EmbeddingOptions(9, kWidth).sparse(sparse)))) {}
  nn::Embedding table;
};

TEST(Engine, TakesSparseGradients) {
  RunOnRanks(2, [](const World& world) {
    ExpectSame(Train(world, Maker<Sparse>(true), {.stage = 3}, 3),
               TrainPlainly(Maker<Sparse>(false), {}, 3), 1e-5);
  });
}

TEST(Engine, StartsFromRankZerosModelAndCastsBuffersAndInputs) {
  RunOnRanks(2, [](const World& world) {
    const nn::BatchNorm1d norm(4);
    norm->running_mean.fill_(world.rank() + 2);
    norm->weight.data().fill_(world.rank() + 3);
    Engine engine(norm, world, R"({"bf16": {"enabled": true}, "optimizer": {"type": "Adam"}})");
    EXPECT_EQ(engine.micro_batch_size(), 1);
    EXPECT_EQ(engine.rounds_per_step(), 1);
    EXPECT_EQ(norm->running_mean.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(Near(norm->running_mean, at::full(4, 2), 0));
    EXPECT_TRUE(Near(norm->weight, at::full(4, 3), 0));

    const at::Tensor output = engine.Forward(at::randn({5, 4}, at::kDouble));
    EXPECT_EQ(output.scalar_type(), at::kBFloat16);
    EXPECT_EQ(norm->num_batches_tracked.scalar_type(), at::kLong);
    EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 1);
  });
}

TEST(Engine, TwoEnginesInterleaveAndAgreeOnlyOnTheSameData) {
  RunOnRanks(2, [](const World& world) {
    for (const uint64_t other_seed : {0, 1}) {
      const std::string config = Settings{.stage = 3, .micro_batches = 2}.Json();
      Engine first(Maker<Stack>()(), world, config);
      Engine second(Maker<Stack>()(), world, config);
      for (int step = 0; step < 3; ++step) {
        const Batch a = MakeBatch(step, world.rank());
        const Batch b = MakeBatch(step, world.rank(), other_seed);
        const at::Tensor first_loss = Loss(first.Forward(a.x, 0), a.y);
        const at::Tensor second_loss = Loss(second.Forward(b.x, 0), b.y);
        first.Backward(first_loss);
        second.Backward(second_loss);
        second.Step();
        first.Step();
      }
      const auto others = Weights(second);
      for (const auto& [name, weight] : Weights(first)) {
        EXPECT_EQ(weight.equal(others.at(name)), other_seed == 0) << name;
      }
    }
  });
}

// Learns from a teacher's output, and is judged through the teacher too.
struct Student : Stack {
  using Teacher = std::function<at::Tensor(const at::Tensor&)>;
  explicit Student(Teacher teacher) : teacher(std::move(teacher)) {}
  at::Tensor forward(const at::Tensor& x, int64_t micro_batch) override {
    const at::Tensor hint = teacher(x);
    return teacher(Stack::forward(x, micro_batch)) - hint;
  }
  Teacher teacher;
};

TEST(Engine, AFrozenTeacherServesAStudentAndStaysAsItIs) {
  RunOnRanks(2, [](const World& world) {
    const auto make_teacher = []() -> std::shared_ptr<Model> {
      at::manual_seed(99);
      return std::make_shared<Stack>();
    };
    const std::shared_ptr<Model> plain = make_teacher();
    const History expected = TrainPlainly(
        Maker<Student>([&](const at::Tensor& x) { return plain->forward(x, 0); }), {}, 4);

    Engine teacher(make_teacher(), world, Settings{.stage = 3, .optimizer = ""}.Json());
    // Half of the weights, each padded by less than a block, and nothing else.
    int64_t most = 0;
    for (const at::Tensor& parameter : plain->parameters()) most += (parameter.numel() + 128) * 2;
    EXPECT_LE(teacher.memory().device_bytes, most);

    const auto teach = [&](const at::Tensor& x) { return teacher.Forward(x, 0); };
    ExpectSame(Train(world, Maker<Student>(teach), {.stage = 2}, 4), expected, 1e-5);
    for (const auto& [name, weight] : Weights(teacher)) {
      EXPECT_TRUE(Near(weight, plain->named_parameters()[name], 0));
      EXPECT_EQ(teacher.module().named_parameters()[name].storage().nbytes(), 0);
    }
    EXPECT_TRUE(Throws([&] { teacher.Step(); }, {"frozen"}));
  });
}

}  // namespace
}  // namespace zerod
