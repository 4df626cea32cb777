// The kernels' arguments as raw memory, the same for every device. kernels.h and layer_kernels.h
// say what each computes.

#ifndef ZEROD_ENGINE_KERNELS_ARRAYS_H_
#define ZEROD_ENGINE_KERNELS_ARRAYS_H_

#include <cstdint>

#include "engine/kernels/nf4.h"
#include "engine/kernels/sigmoid_unit.h"

namespace zerod::kernels {

// What a `void*` points to.
enum class Element { kFp32, kBf16, kFp16 };

constexpr int64_t BytesOf(Element type) { return type == Element::kFp32 ? 4 : 2; }

struct SumArrays {
  static constexpr int kMostSources = 64;

  int64_t numel;
  float* sum;
  Element source_type;
  int count;
  int first_source;  // The number of sources[0], in a fault.
  bool overwrite;
  int64_t* fault;  // May be null.
  const void* sources[kMostSources];
};

struct SquareArrays {
  int64_t numel;
  Element type;
  const void* values;
  uint64_t* words;
};

struct UpdateArrays {
  int64_t numel;
  Element gradient_type;
  const void* gradient;
  float* master;
  float* first;
  float* second;
  void* weights;  // May be null.
  Element weights_type;
  // If not null, these take the place of `first` and `second`. See packed_moments.h.
  uint16_t* codes;
  uint32_t* tops;
};

struct Nf4Arrays {
  int64_t numel;
  Nf4Block* blocks;
  Element type;
  void* values;
};

struct LogitArrays {
  Element type;
  int64_t rows;
  int64_t classes;
  int64_t stride;  // From one row to the next.
  void* logits;
  const int64_t* targets;
  const float* gradient_scale;  // May be null.
  float* losses;
};

struct Fp8Arrays {
  // All start as 0. cuBLAS wants a scale to be aligned.
  struct alignas(16) Results {
    float inverse_scale;
    float maximum;
    float own_maximum;  // Room for a first pass, when there is no past maximum.
  };

  Element type;
  int64_t rows;
  int64_t columns;
  const void* source;
  float past_maximum;
  bool e4m3;
  void* values;         // Bytes or floats, as the backend says. Bytes may be null.
  uint8_t* transposed;  // [columns, padded_rows]. May be null.
  int64_t padded_rows;
  Results* results;
};

// In the next two, a kernel runs backward if there is a `gradient`.

struct NormArrays {
  Element type;
  int64_t rows;
  int64_t width;
  bool centred;
  const void* input;
  const void* weight;
  const void* addend;  // May be null. Forward adds it to the input, and backward to the output.
  void* output;        // In backward, the input's gradient.
  float* moments;
  // Forward.
  void* sum;         // If there is an addend.
  const void* bias;  // If `centred`.
  float eps;
  // Backward.
  const void* gradient;
  float* parts;  // Room for partial sums: [Backend::NormParts(), 2, width].
  void* sums;    // Gets the weight's gradient, and then the bias's if `centred`.
  // Both.
  float weight_offset;  // Is added to each weight, in fp32.
};

struct ActivationArrays {
  Element type;
  int64_t rows;
  int64_t width;  // Of the output.
  SigmoidUnit unit;
  bool gated;
  const void* input;
  void* output;  // May be null in backward.
  const void* gradient;
  void* input_gradient;
};

struct RotationArrays {
  Element type;
  int64_t tokens;
  int64_t heads;
  int64_t width;
  const void* input;
  int64_t input_stride;  // From one token to the next.
  const float* cos_sin;
  float direction;  // 1 or -1.
  void* output;
  int64_t output_stride;
};

// Group g is of the terms places[starts[g]] to places[starts[g + 1] - 1], and goes to rows[g].
struct RowArrays {
  Element type;
  int64_t groups;
  int64_t width;
  const void* terms;
  const int64_t* rows;
  const int64_t* starts;
  const int64_t* places;
  void* table;
};

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_ARRAYS_H_
