// The optimizers' arithmetic, written once for every device. `V` is a vector or a float, with the
// operators + - * /, Sqrt() and Sign(), which leaves 0 alone; `splat` makes one from a float. Each
// operation rounds once, as IEEE 754 says, so all devices agree as long as no compiler fuses a
// multiply and an add.
//
// There is no include guard: it is included once for each instruction set, in that set's namespace,
// after update_rule.h and with ZEROD_ARITHMETIC defined as the functions' qualifier.

template <UpdateRule::Kind kKind, typename V, typename Splat>
ZEROD_ARITHMETIC void UpdateElement(const UpdateRule& rule, Splat splat, V gradient, V& weight,
                                    V& first, V& second) {
  gradient = gradient * splat(rule.gradient_factor);
  if (rule.coupled_decay != 0) gradient = gradient + splat(rule.coupled_decay) * weight;

  V direction = gradient;
  if constexpr (kKind == UpdateRule::Kind::kLion) {
    direction = Sign(splat(rule.blend_keep) * first + splat(rule.blend_take) * gradient);
  }
  if constexpr (UpdateRule::HasFirst(kKind)) {
    first = splat(rule.first_keep) * first + splat(rule.first_take) * gradient;
    if constexpr (kKind != UpdateRule::Kind::kLion) direction = first;
  }
  if constexpr (kKind == UpdateRule::Kind::kMomentum) {
    if (rule.nesterov_momentum != 0) direction = gradient + splat(rule.nesterov_momentum) * first;
  }
  if constexpr (UpdateRule::HasSecond(kKind)) {
    second = splat(rule.second_keep) * second + splat(rule.second_take) * gradient * gradient;
    direction = direction / (Sqrt(second) * splat(rule.inverse_root_correction) + splat(rule.eps));
  }
  weight = weight * splat(rule.weight_keep) - splat(rule.step_size) * direction;
}
