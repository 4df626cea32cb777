// Disk offload, of a model that is far larger than the pool of buffers.

#include <gmock/gmock.h>
#include <torch/optim/adamw.h>

#include "engine/zero/engine_core.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

struct Broad : Model {
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    return out(b->forward(a->forward(in(x).tanh()).tanh()));
  }
  Linear in = register_module("in", Linear(kWidth, 411));
  std::shared_ptr<Unit<LinearImpl>> a = register_module("a", MakeUnit<LinearImpl>(411, 503));
  std::shared_ptr<Unit<LinearImpl>> b = register_module("b", MakeUnit<LinearImpl>(503, 397));
  Linear out = register_module("out", Linear(397, kWidth));
};

TEST(DiskOffload, ChangesNoBitOfAnyOptimizerAndSavesFromThere) {
  const TempDir dir;
  RunOnGloo(2, [&](const World& world) {
    for (const std::string type : {"AdamW", "AdamW8bit", "Lamb", "Muon"}) {
      const Settings base{.precision = type == "Lamb" ? Settings().precision : kBf16,
                          .reproducible = true,
                          .optimizer = R"({"params": {"lr": 0.001}, "type": ")" + type + R"("})"};
      Engine plain(Maker<Broad>()(), world, base.Json());
      Train(plain, 1);
      const History expected = Train(plain, 1);
      for (const auto& [stage, optimizer, param] :
           {std::tuple{1, true, false}, {3, false, true}, {3, true, true}}) {
        if (type != "AdamW" && !(optimizer && param)) continue;
        Settings settings = base;
        std::tie(settings.stage, settings.offload_optimizer, settings.offload_param,
                 settings.on_disk) = std::tuple(stage, optimizer, param, true);
        SCOPED_TRACE(settings);
        Engine first(Maker<Broad>()(), world, settings.Json());
        Train(first, 1);
        first.SaveCheckpoint(dir.path());
        Engine second(Maker<Broad>()(), world, settings.Json());
        second.LoadCheckpoint(dir.path());
        ExpectSame(Train(second, 1), expected, 0);
      }
    }
  });
}

TEST(DiskOffload, AStepMovesNoMoreThanItMust) {
  RunOnGloo(1, [](const World& world) {
    const Settings settings{
        .stage = 2, .offload_optimizer = true, .micro_batches = 1, .on_disk = true};
    Engine engine(Maker<Broad>()(), world, settings.Json());
    const auto step = [&] {
      RunMicroSteps(engine);
      engine.Step();
      return engine.core().resources().disk->traffic();
    };
    const Disk::Traffic before = step();
    const Disk::Traffic after = step();
    // There are four arrays. The gradient is read twice: for the norm, and for the update.
    EXPECT_NEAR(static_cast<double>(after.read - before.read) / after.reserved, 5.0 / 4, 0.03);
    EXPECT_NEAR(static_cast<double>(after.written - before.written) / after.reserved, 1, 0.03);
    EXPECT_EQ(engine.memory().offloaded_bytes, 0);
  });
}

TEST(DiskOffload, LeavesTheStateOfTheUsersOptimizerInHostMemory) {
  RunOnGloo(1, [](const World& world) {
    const Settings settings{
        .stage = 2, .offload_optimizer = true, .optimizer = "", .on_disk = true};
    testing::internal::CaptureStderr();
    const Engine engine(Maker<Stack>()(), world, settings.Json(),
                        {.optimizer = [](const auto& groups) {
                          return std::make_unique<torch::optim::AdamW>(groups);
                        }});
    EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("stays in host memory"));
    EXPECT_EQ(engine.memory().disk_bytes, 0);
  });
}

}  // namespace
}  // namespace zerod
