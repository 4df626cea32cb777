#ifndef ZEROD_ENGINE_KERNELS_SIGMOID_UNIT_H_
#define ZEROD_ENGINE_KERNELS_SIGMOID_UNIT_H_

namespace zerod::kernels {

// The activation x * sigmoid(linear * x + cubic * x^3).
struct SigmoidUnit {
  float linear;
  float cubic;
};

inline constexpr SigmoidUnit kSilu{1, 0};
// (1 + tanh(u)) / 2 is sigmoid(2u), and u is sqrt(2 / pi) * (x + 0.044715 * x^3).
inline constexpr SigmoidUnit kGeluTanh{1.5957691216057308f, 1.5957691216057308f * 0.044715f};

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_SIGMOID_UNIT_H_
