#include "tests/engine/support/emulator/grid.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <stdexcept>

namespace zerod::emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = size_t{64} << 10;

struct Stop {
  enum class Kind { kEnd, kBarrier, kShuffle };
  Kind kind = Kind::kEnd;
  int site = 0;

  bool operator==(const Stop&) const = default;
};

struct Fiber {
  Fiber() { getcontext(&context); }

  ucontext_t context;
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  Stop stop;
  int distance = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
};

struct Machine {
  ucontext_t scheduler;
  std::array<Fiber, kMostThreads> fibers;
  const std::function<void()>* kernel = nullptr;
};

Machine& TheMachine() {
  static Machine machine;
  return machine;
}

Fiber& Running() { return TheMachine().fibers[place.thread.x]; }

void Pause(Stop stop) {
  Running().stop = stop;
  swapcontext(&Running().context, &TheMachine().scheduler);
}

void RunThread() {
  (*TheMachine().kernel)();
  Running().stop = {};
}

unsigned InTurn(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

Stop CommonStop(std::span<const Fiber> fibers) {
  if (std::ranges::any_of(fibers, [&](const Fiber& each) { return each.stop != fibers[0].stop; })) {
    throw std::logic_error("only some threads reached a barrier or a shuffle");
  }
  return fibers[0].stop;
}

// Up to a barrier, or the end.
void RunWarp(unsigned first) {
  const std::span lanes = std::span(TheMachine().fibers).subspan(first, kWarp);
  while (true) {
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      place.thread.x = first + InTurn(turn, kWarp);
      swapcontext(&TheMachine().scheduler, &Running().context);
    }
    if (CommonStop(lanes).kind != Stop::Kind::kShuffle) return;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      lanes[lane].received = lanes[(lane ^ lanes[lane].distance) % kWarp].sent;
    }
  }
}

void RunBlock(unsigned threads) {
  const std::span fibers = std::span(TheMachine().fibers).first(threads);
  for (Fiber& fiber : fibers) {
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
    fiber.context.uc_link = &TheMachine().scheduler;
    makecontext(&fiber.context, RunThread, 0);
  }
  const unsigned warps = threads / kWarp;
  do {
    for (unsigned turn = 0; turn < warps; ++turn) RunWarp(InTurn(turn, warps) * kWarp);
  } while (CommonStop(fibers).kind != Stop::Kind::kEnd);
}

}  // namespace

void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (dry_launches != nullptr) {
    ++*dry_launches;
    return;
  }
  if (blocks == 0 || threads == 0 || threads > kMostThreads || threads % kWarp != 0) {
    throw std::logic_error("a grid must have blocks, of 1 to 32 whole warps");
  }
  TheMachine().kernel = &kernel;
  place.blocks.x = blocks;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    place.block.x = InTurn(turn, blocks);
    RunBlock(threads);
  }
}

void Barrier(int site) { Pause({Stop::Kind::kBarrier, site}); }

uint64_t Shuffle(uint64_t bits, int distance, int site) {
  Running().sent = bits;
  Running().distance = distance;
  Pause({Stop::Kind::kShuffle, site});
  return Running().received;
}

}  // namespace zerod::emulator
