// The layers' arithmetic on one element, written once for every device. It is included as
// arithmetic-inl.h is, after sigmoid_unit.h. `V` also has MulAdd(), NegMulAdd() and Sigmoid().
// Devices differ in that last one and in the order of a row's sums, so they agree only to rounding.

// `scale` is the inverse of the row's deviation.
template <typename V>
ZEROD_ARITHMETIC V Standardized(V input, V mean, V scale) {
  return (input - mean) * scale;
}

// `weighted` is the output's gradient times the weight. Over the row, `shift` is its mean (0 for
// RMSNorm), and `slope` is `scale` times the mean of its product with the standardized input.
template <typename V>
ZEROD_ARITHMETIC V NormInputGradient(V weighted, V input, V mean, V scale, V shift, V slope) {
  return (weighted - MulAdd(input - mean, slope, shift)) * scale;
}

// Returns the unit's value, and sets its derivative.
template <typename V, typename Splat>
ZEROD_ARITHMETIC V ActivateElement(SigmoidUnit unit, Splat splat, V x, V& derivative) {
  const V curve = splat(unit.cubic) * x * x;
  const V gate = Sigmoid((splat(unit.linear) + curve) * x);
  const V value = x * gate;
  derivative = MulAdd(value * (splat(1) - gate), MulAdd(splat(3), curve, splat(unit.linear)), gate);
  return value;
}

template <typename V>
ZEROD_ARITHMETIC void RotatePair(V cos, V sin, V& first, V& second) {
  const V turned = NegMulAdd(second, sin, first * cos);
  second = MulAdd(first, sin, second * cos);
  first = turned;
}
