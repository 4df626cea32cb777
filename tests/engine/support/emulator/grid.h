// Runs a CUDA kernel's grid on one thread of a CPU: a block at a time, with a fiber for each of its
// threads. Each warp runs on to the next barrier before another starts, which is as far apart as a
// GPU may let them drift, so a missing barrier gives a wrong result.
//
// The headers beside this one stand in for the parts of CUDA that engine/kernels/cuda/ uses.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_GRID_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_GRID_H_

#include <cstdint>
#include <functional>

namespace zerod::emulator {

struct Coordinate {
  unsigned x = 0;
};

struct Place {
  Coordinate thread;
  Coordinate block;
  Coordinate blocks;
};

// Of the thread that is running.
inline Place place;
// Whether blocks, warps and lanes take their turns from last to first.
inline bool backwards = false;
// If set, a launch is only counted there.
inline int64_t* dry_launches = nullptr;

// Throws std::logic_error where a GPU might hang: if only some threads reach a barrier or a
// shuffle.
void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// For a kernel to call. `site` tells one call from another.
void Barrier(int site);
// Returns the `bits` of the lane whose number is this one's XOR `distance`.
uint64_t Shuffle(uint64_t bits, int distance, int site);

}  // namespace zerod::emulator

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_GRID_H_
