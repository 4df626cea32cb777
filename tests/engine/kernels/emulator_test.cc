// The emulator itself, and the CUDA kernels in it by themselves.

#include <ATen/ATen.h>
#include <gtest/gtest-spi.h>
#include <sys/mman.h>

#include <array>
#include <cmath>
#include <stdexcept>

#include "engine/kernels/kernels.h"
#include "engine/kernels/layer_kernels.h"
#include "tests/engine/kernels/emulation.h"
#include "tests/engine/support/emulator/grid.h"
#include "tests/engine/support/ranks.h"
#include "worker/selftest/check.h"

namespace zerod {
namespace {

using emulator::place;

TEST(Emulator, ShowsAMissingBarrier) {
  for (const bool waits : {false, true}) {
    std::array<int, 64> shared{};
    int seen = 0;
    emulator::RunGrid(1, 64, [&] {
      shared[place.thread.x] = 1;
      if (waits) emulator::Barrier(0);
      seen += shared[63 - place.thread.x];
    });
    EXPECT_EQ(seen, waits ? 64 : 32);
  }
}

TEST(Emulator, RefusesABarrierOrAShuffleThatSomeThreadsMiss) {
  const auto barrier = [] {
    if (place.thread.x < 32) emulator::Barrier(0);
  };
  const auto shuffle = [] {
    if (place.thread.x != 40) emulator::Shuffle(0, 1, 0);
  };
  EXPECT_THROW(emulator::RunGrid(1, 64, barrier), std::logic_error);
  EXPECT_THROW(emulator::RunGrid(1, 64, shuffle), std::logic_error);
}

TEST(Emulator, ShowsAWriteJustOutsideATensor) {
  const GuardedMemory guarded;
  for (const int index : {-1, 3}) {
    EXPECT_NONFATAL_FAILURE(at::empty(3).data_ptr<float>()[index] = 0, "outside a tensor of 12");
  }
}

TEST(EmulatedKernels, PassTheSelftestsChecksAgainstPlainReferences) {
  RunProcesses(1, [](int) {
    const EmulatedGpu gpu(/*narrow=*/true);
    for (const auto& checks : {selftest::KernelChecks(at::kCPU), selftest::LayerChecks(at::kCPU)}) {
      for (const selftest::Check& check : checks) {
        // At these sizes the norms are slow to emulate. They are left to cuda_parity_test.cc.
        if (check.name.starts_with("Normalize")) continue;
        EXPECT_EQ(selftest::RunCheck(check).result().detail, "") << check.name;
      }
    }
  });
}

// Of which only the pages that are touched exist.
at::Tensor Vast(int64_t rows, int64_t width) {
  const size_t bytes = rows * width * sizeof(at::BFloat16);
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(memory != MAP_FAILED);
  return at::from_blob(
      memory, {rows, width}, [bytes](void* data) { munmap(data, bytes); }, at::kBFloat16);
}

TEST(EmulatedKernels, ReachBeyondFourBillionElements) {
  const EmulatedGpu gpu(/*narrow=*/false);
  const int64_t last = (int64_t{1} << 26) + 1;
  const at::Tensor table = Vast(last + 1, 64);
  kernels::AddRows(table, at::ones({1, 64}, at::kBFloat16), {&last, 1}, -1);
  EXPECT_EQ(table[last].sum().item<float>(), 64);

  // Its two rows are 2^32 + 64 elements apart.
  const at::Tensor logits = table.slice(0, 0, last + 1, last);
  const at::Tensor losses = kernels::CrossEntropy(logits, at::zeros(2, at::kLong), at::ones(1));
  EXPECT_TRUE(Near(losses, at::full(2, std::log(64)), 1e-6));
  EXPECT_EQ(table[last][1].item<float>(), 1.0f / 64);
}

TEST(EmulatedKernels, GiveNanForATargetThatIsNoClass) {
  const GuardedMemory guarded;
  const EmulatedGpu gpu(/*narrow=*/false);
  const at::Tensor targets = at::tensor({int64_t{-1}, int64_t{4}});
  EXPECT_TRUE(
      kernels::CrossEntropy(at::ones({2, 4}), targets, at::ones(1)).isnan().all().item<bool>());
}

}  // namespace
}  // namespace zerod
