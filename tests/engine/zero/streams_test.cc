// The engine on a device with streams: see late_device/.

#include <torch/optim/adamw.h>

#include <filesystem>
#include <fstream>
#include <regex>

#include "engine/zero/engine_core.h"
#include "tests/engine/support/late_device/device.h"
#include "tests/engine/support/late_device/queues.h"
#include "tests/engine/support/late_device/ranks.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

using late::Queues;
using late::Rank;
using late::RunOnLateDevices;

// With no wait.
at::Tensor Upload(const at::Tensor& tensor, const World& world) {
  return at::empty(tensor.sizes(), tensor.options().pinned_memory(true))
      .copy_(tensor)
      .to(world.device(), tensor.scalar_type(), /*non_blocking=*/true);
}

void RunMicroStep(Engine<Model>& engine, double factor = 1) {
  const std::optional<int64_t> number = engine.micro_batch();
  const Batch batch = MakeBatch(engine.steps(), number.value_or(0));
  const at::Tensor x = Upload(batch.x * (number ? factor : NAN), engine.world());
  engine.Backward(Loss(engine.Forward(x, 0), Upload(batch.y, engine.world())));
}

StepResult RunStep(Engine<Model>& engine, double factor = 1) {
  for (int64_t round = 0; round < engine.rounds_per_step(); ++round) RunMicroStep(engine, factor);
  return engine.Step().value();
}

// What a run has seen. The tensors stay on the device until it has ended, so looking adds no wait.
using Seen = std::vector<at::Tensor>;

void SeeStep(Engine<Model>& engine, Seen& seen) {
  const StepResult result = RunStep(engine);
  seen.push_back(at::tensor({result.loss, result.grad_norm}));
}

void SeeWeights(Engine<Model>& engine, Seen& seen) {
  for (const auto& [name, weight] : Weights(engine)) seen.push_back(weight);
}

at::Tensor Evaluate(Engine<Model>& engine) {
  const at::NoGradGuard no_grad;
  return engine.Forward(Upload(MakeBatch(9, 0).x, engine.world()), 0);
}

// Whether memory that was freed stays as its next user leaves it.
at::Tensor FreedMemoryIsLeftAlone() {
  const std::vector<at::Tensor> taken = late::TakeFreeMemory();
  // A mark for each, since late work may only copy one to another.
  const auto mark = [](size_t i) { return static_cast<int>(i % 251); };
  for (size_t i = 0; i < taken.size(); ++i) taken[i].fill_(mark(i));
  Queues::Get().ReachAll();
  bool intact = true;
  for (size_t i = 0; i < taken.size(); ++i) {
    intact = intact && (late::Alias(taken[i]) == mark(i)).all().item<bool>();
  }
  return at::scalar_tensor(intact);
}

Seen Training(const World& world, const Settings& settings, const EngineOptions& options = {}) {
  std::optional<ShardedScope> sharded(world);
  const std::shared_ptr<Model> model = Maker<Stack>()();
  sharded.reset();
  Engine engine(model, world, settings.Json(), options);
  Seen seen;
  for (int step = 0; step < 2; ++step) {
    SeeStep(engine, seen);
    if (settings.stage < 3 && !options.overlap_gather)
      seen.push_back(model->parameters().back().detach().clone());
  }
  SeeWeights(engine, seen);
  return seen;
}

Seen Quantized(const World& world, const Settings& settings) {
  const std::shared_ptr<Model> model = Maker<Stack>()();
  for (const char* name : {"a.up.weight", "b.up.weight"})
    model->named_parameters()[name].requires_grad_(false);
  Engine engine(model, world, settings.Json());
  Seen seen;
  SeeStep(engine, seen);
  SeeWeights(engine, seen);
  return seen;
}

Seen OwnOptimizer(const World& world, Settings settings) {
  settings.optimizer = "";
  const OptimizerFactory adam = [](const std::vector<torch::optim::OptimizerParamGroup>& groups) {
    return std::make_unique<torch::optim::AdamW>(groups);
  };
  return Training(world, settings, {.optimizer = adam});
}

Seen Access(const World& world, const Settings& settings) {
  Engine engine(Maker<Stack>()(), world, settings.Json());
  const at::Tensor weight = engine.module().named_parameters()["b.up.weight"];
  const at::Tensor value = at::linspace(-1, 1, weight.numel()).view(weight.sizes());
  Seen seen = {Evaluate(engine)};
  engine.SetParameter(weight, value);
  seen.push_back(Evaluate(engine));
  for (int64_t round = 0; round < engine.rounds_per_step(); ++round) RunMicroStep(engine);
  seen.push_back(engine.GetGradient(weight));
  engine.SetGradient(weight, value);
  engine.Step();
  seen.push_back(engine.GetOptimizerState(weight, "exp_avg"));
  engine.SetOptimizerState(weight, "exp_avg", value);
  {
    const GatherScope gathered(engine, {weight}, GatherScope::Access::kWrite);
    weight.detach().mul_(2);
  }
  SeeStep(engine, seen);
  engine.ReadParameter(weight, 3, seen.emplace_back(at::empty(600)));
  return seen;
}

Seen Checkpoints(const World& world, const Settings& settings, const std::filesystem::path& dir) {
  Engine engine(Maker<Stack>()(), world, settings.Json());
  Seen seen;
  SeeStep(engine, seen);
  engine.SaveCheckpoint(dir);
  SeeStep(engine, seen);
  seen.push_back(Evaluate(engine));
  engine.LoadCheckpoint(dir);
  SeeStep(engine, seen);
  SeeWeights(engine, seen);
  return seen;
}

Seen Dropped(const World& world, const Settings& settings) {
  Engine engine(Maker<Stack>()(), world, settings.Json());
  for (int64_t round = 0; round < engine.rounds_per_step(); ++round) RunMicroStep(engine, 3);
  engine.core().DropGradients();
  Seen seen = {FreedMemoryIsLeftAlone()};
  SeeStep(engine, seen);
  return seen;
}

Seen LeftUnfinished(const World& world, const Settings& settings) {
  const auto model = std::dynamic_pointer_cast<Stack>(Maker<Stack>()());
  Seen seen;
  {
    Engine<Model> engine(model, world, settings.Json());
    {
      // The second block is prefetched in vain, and the scope's end frees its buffer.
      const GatherScope gathered(engine, {model->in->weight});
      const at::Tensor x = Upload(MakeBatch(0, 0).x, world);
      seen.push_back(engine.Run([&] { return model->blocks[0]->forward(x).detach(); }));
    }
    seen.push_back(FreedMemoryIsLeftAlone());
    RunMicroStep(engine);
    // This one's end frees the buffers of gradients that are still being added.
    {
      const GatherScope gathered(engine, {model->in->weight});
    }
    seen.push_back(FreedMemoryIsLeftAlone());
    RunMicroStep(engine);
    seen.push_back(at::tensor(engine.Step().value().grad_norm));
    RunMicroStep(engine);
  }
  seen.push_back(FreedMemoryIsLeftAlone());
  return seen;
}

// Something to do with an engine, which must see the same bits on the late device as on the CPU.
struct Case {
  // Collective, even for a rank that is alone.
  bool Holds(const Rank& rank, int laggard) {
    const late::Worlds& worlds = alone ? rank.alone : rank.together;
    if (expected.empty() && has_own_products) {
      late::Restart(late::kNoLaggard);
      for (const at::Tensor& seen : run(worlds.late)) expected.push_back(seen.cpu());
    }
    if (expected.empty()) expected = run(worlds.cpu);
    late::Restart(laggard);
    const auto same = [](const at::Tensor& a, const at::Tensor& b) { return a.cpu().equal(b); };
    const at::Tensor holds =
        at::scalar_tensor(std::ranges::equal(run(worlds.late), expected, same));
    rank.together.cpu.AllReduce(holds, World::Reduction::kMin);
    return holds.item<bool>();
  }

  std::string name;
  bool alone;
  std::function<Seen(const World&)> run;
  bool has_own_products;  // On a CPU, so the device must only agree with itself.
  Seen expected;
};

std::vector<Case> Cases(const Rank& rank, const TempDir& dir) {
  const auto checkpoints = [&rank, &dir](const World& world, const Settings& settings) {
    static int runs = 0;
    const int user = world.size() == 1 ? rank.together.cpu.rank() : 0;
    return Checkpoints(world, settings, dir / c10::str(++runs, "-", user));
  };
  const auto training = [](const World& world, const Settings& s) { return Training(world, s); };
  std::vector<Case> cases;
  const auto add = [&](const std::string& name, bool alone, const auto& run, Settings settings) {
    settings.micro_batches = alone ? 2 : 3;
    cases.push_back({c10::str(name, alone ? " alone " : " ", settings), alone,
                     [=](const World& world) { return run(world, settings); },
                     settings.optimizer.find("Muon") != std::string::npos});
  };
  const Settings offloaded{.stage = 3, .offload_optimizer = true, .offload_param = true};
  for (const Settings& settings : EveryLayout({.precision = kBf16})) {
    add("training", false, training, settings);
  }
  add("training", false, training, {.stage = 1, .reproducible = true});
  for (const Settings& settings : {Settings{.stage = 3}, {.stage = 2, .offload_optimizer = true}}) {
    add("training", true, training, settings);
    add("own optimizer", false, OwnOptimizer, settings);
    add("access", false, Access, settings);
  }
  for (const std::string type : {"AdamW8bit", "Lamb", "Muon"}) {
    const std::string optimizer = R"({"type": ")" + type + R"("})";
    add("checkpoints", false, checkpoints, {.stage = 3, .optimizer = optimizer});
    add("training", false, training,
        {.stage = 2, .offload_optimizer = true, .optimizer = optimizer});
  }
  for (const int stage : {2, 3})
    add("quantized", false, Quantized, {.stage = stage, .quantize = true});
  add("access", false, Access, offloaded);
  add("access", true, Access, {.stage = 2, .offload_optimizer = true});
  add("checkpoints", false, checkpoints, {.stage = 3});
  add("checkpoints", false, checkpoints, offloaded);
  for (const int stage : {0, 3}) {
    add("training", false, training, {.stage = stage, .precision = kBf16, .shard_size = 1});
  }
  add("overlapped", false,
      [](const World& world, const Settings& s) {
        return Training(world, s, {.overlap_gather = true});
      },
      {.stage = 2, .offload_optimizer = true});
  add("one micro-step", true,
      [](const World& world, Settings s) {
        s.micro_batches = 1;
        return Access(world, s);
      },
      {.stage = 2, .precision = kBf16});
  for (const int stage : {1, 3}) add("dropped", false, Dropped, {.stage = stage});
  add("left unfinished", true, LeftUnfinished, {.stage = 3});
  return cases;
}

TEST(Streams, GiveTheBitsOfTheCpuWhicheverOfThemLags) {
  const TempDir dir;
  RunOnLateDevices(2, [&](const Rank& rank) {
    for (Case& one : Cases(rank, dir)) {
      for (int laggard = 0; laggard < late::kStreams; ++laggard) {
        EXPECT_TRUE(one.Holds(rank, laggard)) << one.name << ", stream " << laggard << " lagging";
      }
    }
  });
}

// By file. A call that passes on its caller's place is not one.
std::map<std::string, int> WaitsInTheSource() {
  const std::regex call(R"((^|[ .>])Await(OnHost|All|Weights)?\((?!.*place\)))");
  std::map<std::string, int> counts;
  for (const char* folder : {"engine/state", "engine/zero"}) {
    for (const auto& file : std::filesystem::directory_iterator(SourcePath(folder))) {
      std::ifstream source(file.path());
      for (std::string line; file.path().extension() == ".cc" && std::getline(source, line);) {
        if (line.find("Await") != std::string::npos && std::regex_search(line, call)) {
          ++counts[file.path().filename()];
        }
      }
    }
  }
  return counts;
}

TEST(Streams, LoseThoseBitsWithoutAnyOneWait) {
  const TempDir dir;
  RunOnLateDevices(2, [&](const Rank& rank) {
    std::vector<Case> cases = Cases(rank, dir);
    std::map<std::string, std::vector<Case*>> cases_by_place;
    for (Case& one : cases) {
      ASSERT_TRUE(one.Holds(rank, late::kNoLaggard)) << one.name;
      for (const std::string& place : std::exchange(rank.streams->places, {})) {
        // The later cases are the more special, and so the likelier to be the one.
        cases_by_place[place].insert(cases_by_place[place].begin(), &one);
      }
    }
    std::map<std::string, int> counts;
    for (const auto& [place, users] : cases_by_place) {
      ++counts[place.substr(0, place.find(':'))];
      rank.streams->left_out = place;
      std::string failure;
      for (size_t i = 0; i < users.size() * late::kStreams && failure.empty(); ++i) {
        Case& one = *users[i / late::kStreams];
        const auto laggard = static_cast<int>(i % late::kStreams);
        if (!one.Holds(rank, laggard)) failure = c10::str(laggard, " lagging fails ", one.name);
      }
      EXPECT_NE(failure, "") << "nothing fails without the wait at " << place;
      if (rank.together.cpu.is_global_zero()) {
        std::cout << place << ": stream " << failure.substr(0, failure.find(" {")) << '\n';
      }
    }
    EXPECT_EQ(counts, WaitsInTheSource());
  });
}

// Dropout, recomputation and a tracker of maxima.
struct Busy : Stack, MaximaTracker {
  explicit Busy(bool recompute) : Stack(0.5), recompute(recompute) {}
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    at::Tensor hidden = in(x);
    for (const auto& block : blocks) {
      const auto run = [&block](const at::Tensor& h) {
        return block->forward(h) * at::rand({}).item<double>();
      };
      hidden = recompute ? Recompute(run, hidden) : run(hidden);
    }
    maxima = x.abs().amax().view(1);
    return out(hidden);
  }
  at::Tensor TakeMaxima() override { return maxima; }
  void EndStep(const at::Tensor& shared, double) override { maxima = shared; }

  bool recompute;
  at::Tensor maxima;
};

Settings Seeded(Settings settings) {
  settings.reproducible = true;
  settings.more = R"("activation_checkpointing": {"cpu_checkpointing": true})";
  return settings;
}

TEST(Streams, MakeTheHostWaitOnceAStep) {
  RunOnLateDevices(2, [](const Rank& rank) {
    late::Restart(0);
    for (const Settings& settings : EveryLayout(Seeded({}))) {
      if (settings.on_disk) continue;
      Engine engine(Maker<Busy>(true)(), rank.together.late, settings.Json());
      const int64_t before = Queues::Get().host_waits();
      for (int step = 0; step < 2; ++step) {
        const int64_t at_start = Queues::Get().host_waits();
        for (int64_t round = 0; round < engine.rounds_per_step(); ++round) RunMicroStep(engine);
        EXPECT_EQ(Queues::Get().host_waits(), at_start) << settings;
        engine.Step();
      }
      if (settings.offload_optimizer) continue;
      EXPECT_EQ(Queues::Get().host_waits() - before, 2) << settings;
    }
  });
}

TEST(Streams, RecomputeWithTheRandomNumbersOfTheDeviceAndOfTheHost) {
  RunOnLateDevices(2, [](const Rank& rank) {
    late::Restart(0);
    const auto train = [&](bool recompute) {
      const auto model = std::dynamic_pointer_cast<Busy>(Maker<Busy>(recompute)());
      Engine<Model> engine(model, rank.together.late, Seeded({.stage = 3}).Json());
      at::manual_seed(recompute ? 1 : 2);
      const double norm = RunStep(engine).grad_norm;
      std::vector<at::Tensor> inputs(4);
      for (int i = 0; i < 4; ++i) inputs[i] = MakeBatch(0, i).x;
      EXPECT_EQ(model->maxima.item<float>(), at::cat(inputs).abs().max().item<float>());
      return norm;
    };
    EXPECT_EQ(train(true), train(false));
  });
}

TEST(Streams, LetComputeGoOnBesideTheNextGatherAndTheLastReduction) {
  RunOnLateDevices(2, [](const Rank& rank) {
    const auto model = std::dynamic_pointer_cast<Stack>(Maker<Stack>()());
    Engine<Model> engine(model, rank.together.late, Settings{.stage = 3}.Json());
    RunStep(engine);
    late::Restart(late::kTransportStream);
    Queues& queues = Queues::Get();
    const auto compute_ends_before_the_transport = [&] {
      queues.Reach(queues.End(0));
      return !queues.Reached(queues.End(late::kTransportStream));
    };
    engine.Run([&] {
      model->blocks[0]->forward(Upload(MakeBatch(0, 0).x, engine.world()));
      EXPECT_TRUE(compute_ends_before_the_transport());
    });
    RunMicroStep(engine);
    EXPECT_TRUE(compute_ends_before_the_transport());
  });
}

TEST(Streams, UpdateAnOffloadedBucketWhileTheLastIsCopied) {
  RunOnLateDevices(1, [](const Rank& rank) {
    const auto model = std::make_shared<Stack>();
    Engine<Model> engine(model, rank.alone.late,
                         Settings{.stage = 2, .offload_optimizer = true}.Json());
    RunStep(engine);
    late::Restart(static_cast<int>(Stream::kCopy));
    RunStep(engine);
    // The host has updated all three blocks, and has waited for the copy of the first alone.
    const auto on_device = [&] {
      std::vector<at::Tensor> weights;
      weights.reserve(model->blocks.size());
      for (const auto& block : model->blocks) weights.push_back(late::Alias(block->up->weight));
      return at::stack(weights);
    };
    const at::Tensor early = on_device();
    Queues::Get().ReachAll();
    const at::Tensor arrived = (early == on_device()).flatten(1).all(1);
    EXPECT_TRUE(Near(arrived, at::tensor({1, 0, 0}), 0));
  });
}

TEST(Streams, AReduceScatterAgreesToRoundingAndGivesWayAfterAnOverflow) {
  RunOnLateDevices(3, [](const Rank& rank) {
    for (const int stage : {0, 1, 2, 3}) {
      const Settings settings{.stage = stage, .offload_optimizer = stage == 2};
      late::Restart(stage == 3 ? late::kTransportStream : stage + 1);
      const Seen seen = Training(rank.scattering, settings);
      const Seen expected = Training(rank.together.cpu, settings);
      for (size_t i = 0; i < seen.size(); ++i) EXPECT_TRUE(Near(seen[i].cpu(), expected[i], 1e-5));
    }
    const double spoilt = rank.scattering.rank() == 2 ? NAN : 1;
    for (const bool reproducible : {false, true}) {
      Engine engine(Maker<Stack>()(), rank.scattering,
                    Settings{.stage = 2, .reproducible = reproducible}.Json());
      const auto names_the_worker = [&] {
        const StepResult result = RunStep(engine, spoilt);
        EXPECT_TRUE(result.skipped);
        return result.skip_reason.starts_with("rank 2 had a non-finite gradient in ");
      };
      EXPECT_EQ(names_the_worker(), reproducible);
      EXPECT_TRUE(names_the_worker());
      EXPECT_FALSE(RunStep(engine).skipped);
      EXPECT_EQ(names_the_worker(), reproducible);
    }
  });
}

TEST(Streams, AReduceScatterAddsInFp32) {
  RunOnLateDevices(3, [](const Rank& rank) {
    for (const char* precision : {kBf16, kFp16}) {
      late::Restart(late::kTransportStream);
      const auto norm = [&](const World& world) {
        Engine engine(Maker<Stack>()(), world, Settings{.stage = 2, .precision = precision}.Json());
        return RunStep(engine).grad_norm;
      };
      EXPECT_NEAR(norm(rank.scattering) / norm(rank.together.late), 1, 2e-7);
    }
  });
}

TEST(Streams, CarryAWorldsCollectivesButNoneThatTheRanksDisagreeOn) {
  RunOnLateDevices(2, [](const Rank& rank) {
    late::Restart(late::kTransportStream);
    const World& world = rank.together.late;
    const at::Tensor own = at::full(3, world.rank() + 1, at::kFloat);
    for (const at::Tensor& tensor : {Upload(own, world), own.clone()}) {
      EXPECT_TRUE(Near(world.AllGather(tensor)[1].cpu(), at::full(3, 2), 0));
      world.AllReduce(tensor);
      world.Broadcast(tensor.mul_(world.rank()), 1);
      EXPECT_TRUE(Near(tensor.cpu(), at::full(3, 3), 0));
    }
    const int64_t before = Queues::Get().End(late::kTransportStream).pieces;
    EXPECT_TRUE(Throws([&] { world.Broadcast(world.rank() == 0 ? own : Upload(own, world)); },
                       {"disagree", "(3 of float)", "(3 of float, on the device)"}));
    EXPECT_EQ(Queues::Get().End(late::kTransportStream).pieces, before);
  });
}

TEST(Streams, AnEngineRefusesAStreamThatItWouldNotWaitFor) {
  RunOnLateDevices(1, [](const Rank& rank) {
    Engine engine(Maker<Stack>()(), rank.alone.late, Settings().Json());
    const c10::OptionalStreamGuard other = rank.streams->Use(Stream::kCopy);
    EXPECT_TRUE(Throws([&] { Evaluate(engine); }, {"stream that was current when its World"}));
  });
}

}  // namespace
}  // namespace zerod
