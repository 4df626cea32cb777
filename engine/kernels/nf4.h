// NF4, the 4-bit numbers of QLoRA (Dettmers et al., 2023). Each element is one of 16 levels, times
// the largest magnitude among its 64 neighbours.

#ifndef ZEROD_ENGINE_KERNELS_NF4_H_
#define ZEROD_ENGINE_KERNELS_NF4_H_

#include <cstdint>

#include "core/shard_layout.h"

namespace zerod::kernels {

inline constexpr int kNf4Run = 64;

struct Nf4Levels {
  float values[16] = {-1.0f,
                      -0.6961928009986877f,
                      -0.5250730514526367f,
                      -0.39491748809814453f,
                      -0.28444138169288635f,
                      -0.18477343022823334f,
                      -0.09105003625154495f,
                      0.0f,
                      0.07958029955625534f,
                      0.16093020141124725f,
                      0.24611230194568634f,
                      0.33791524171829224f,
                      0.44070982933044434f,
                      0.5626170039176941f,
                      0.7229568362236023f,
                      1.0f};
};

// kBlock elements, in one piece so that a shard is too.
struct Nf4Block {
  uint32_t codes[kBlock / 8];  // The first of each eight is in the lowest bits.
  float maxima[kBlock / kNf4Run];
};
static_assert(sizeof(Nf4Block) == Nf4Bytes(kBlock));

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_NF4_H_
