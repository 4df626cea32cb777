// Rounding to FP8, written once for every device. It is included as arithmetic-inl.h is, after
// fp8_scale.h. `V` also has Min(), Max() and a bitwise And().

// The FP8 number nearest to `size`, which is not negative; or the largest.
template <typename V, typename Splat>
ZEROD_ARITHMETIC V NearestFp8(bool e4m3, Splat splat, V size) {
  size = Min(size, splat(e4m3 ? kLargestE4m3 : kLargestE5m2));
  const V exponent_bits = splat(__builtin_huge_valf());
  const V least_normal = splat(e4m3 ? 0x1p-6f : 0x1p-14f);
  // Adding a power of two whose last bit is the format's spacing makes fp32 do the rounding.
  const V power = Max(And(size, exponent_bits), least_normal) * splat(e4m3 ? 0x1p20f : 0x1p21f);
  return (size + power) - power;
}
