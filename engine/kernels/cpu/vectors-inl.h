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

template <typename T, typename Tag = Floats>
HWY_INLINE hn::Vec<Tag> Load(const T* from, Tag floats = {}) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(floats, from);
  } else {
    return hn::PromoteTo(floats, hn::LoadU(hn::Rebind<T, Tag>(), from));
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

// One vector's worth of an array, at `index`.
struct Whole {
  template <typename T>
  HWY_INLINE Vector operator()(const T* array) const {
    return Load(array + index);
  }
  template <typename T>
  HWY_INLINE void operator()(T* array, Vector values) const {
    Store(values, array + index);
  }
  HWY_INLINE static Vector Only(Vector values) { return values; }

  int64_t index;
};

// The same for an array's last few elements. The other lanes are zero, and are not stored.
struct Tail {
  template <typename T>
  HWY_INLINE Vector operator()(const T* array) const {
    T lanes[kLanes] = {};
    std::copy_n(array + index, count, lanes);
    return Load(lanes);
  }
  template <typename T>
  HWY_INLINE void operator()(T* array, Vector values) const {
    T lanes[kLanes];
    Store(values, lanes);
    std::copy_n(lanes, count, array + index);
  }
  HWY_INLINE Vector Only(Vector values) const {
    return hn::IfThenElseZero(hn::FirstN(Floats(), count), values);
  }

  int64_t index;
  int64_t count;
};

template <typename Function>
HWY_INLINE void ForVectors(Range range, const Function& function) {
  int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) function(Whole{i});
  if (i < range.end) function(Tail{i, range.end - i});
}

// Of numbers that are at most 0. Below `least` it is exactly zero: a subnormal would slow all that
// follows, and add nothing. NaN stays NaN.
[[maybe_unused]] HWY_INLINE Vector ExpOrZero(Vector x, float least) {
  const Vector floor = hn::Set(Floats(), least);
  const Vector power = hn::IfThenZeroElse(hn::Lt(x, floor), hn::Exp(Floats(), hn::Max(x, floor)));
  return hn::IfThenElse(hn::IsNaN(x), x, power);
}
