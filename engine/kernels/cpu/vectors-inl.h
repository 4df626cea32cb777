// Vectors of fp32, loaded from and stored to any floating type.
//
// There is no include guard: it is included once for each instruction set, in that set's namespace.

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());

struct Splat {
  HWY_INLINE Vector operator()(float value) const { return hn::Set(Floats(), value); }
};

template <typename T>
HWY_INLINE Vector Load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(Floats(), from);
  } else {
    return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<T, Floats>(), from));
  }
}

HWY_INLINE void Store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }

HWY_INLINE void Store(Vector values, hwy::float16_t* to) {
  const hn::Rebind<hwy::float16_t, Floats> halves;
  hn::StoreU(hn::DemoteTo(halves, values), halves, to);
}

// Rounds by integer arithmetic, since x86's own instruction flushes subnormals to zero.
HWY_INLINE void Store(Vector values, hwy::bfloat16_t* to) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint16_t, Floats> halves;
  const auto bits = hn::BitCast(words, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(values)), hn::Set(words, 0x7fc0),
                     hn::ShiftRight<16>(bits + odd + hn::Set(words, 0x7fff)));
  hn::StoreU(hn::TruncateTo(halves, rounded), halves, reinterpret_cast<uint16_t*>(to));
}
