#ifndef ZEROD_ENGINE_KERNELS_UPDATE_RULE_H_
#define ZEROD_ENGINE_KERNELS_UPDATE_RULE_H_

#include <cstdint>

namespace zerod::kernels {

// One update of one parameter, with all that depends on the step worked out on the host.
struct UpdateRule {
  enum class Kind { kAdam, kMomentum, kPlainSgd, kLion, kAdagrad };

  static constexpr bool HasFirst(Kind of) { return of != Kind::kPlainSgd && of != Kind::kAdagrad; }
  static constexpr bool HasSecond(Kind of) { return of == Kind::kAdam || of == Kind::kAdagrad; }

  Kind kind = Kind::kAdam;
  float gradient_factor = 1;  // Unscales and clips.
  float coupled_decay = 0;    // This much of the weight is added to the gradient.
  float weight_keep = 1;      // Decoupled decay: the weight is multiplied by it.
  float step_size = 0;        // The learning rate, over Adam's first bias correction.
  // A moment becomes keep * moment + take * (the gradient, or its square).
  float first_keep = 0;
  float first_take = 1;
  float second_keep = 0;
  float second_take = 1;
  float inverse_root_correction = 1;  // 1 / sqrt(Adam's second bias correction).
  float eps = 0;
  float nesterov_momentum = 0;  // 0: not Nesterov's.
  // Lion steps by the sign of this blend of the old first moment and the gradient.
  float blend_keep = 0;
  float blend_take = 1;
  uint32_t salt = 0;  // For rounding packed moments. It differs from step to step.

  bool operator==(const UpdateRule&) const = default;
};

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_UPDATE_RULE_H_
