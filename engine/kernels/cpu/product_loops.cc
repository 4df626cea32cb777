// A product goes block by block. Each block of either side is first packed, as fp32, in the order
// in which it will be read: so any type and either layout cost the same. A panel of the left block
// then stays in the first-level cache, and the right block in the second.

#include "engine/kernels/cpu/product_loops.h"

#include <algorithm>
#include <limits>
#include <type_traits>

#include "engine/kernels/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/product_loops.cc"
#include <hwy/foreach_target.h>
// The above comes first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "engine/kernels/cpu/vectors-inl.h"

// A tile of sums fills three quarters of the 16 or 32 vector registers.
constexpr int64_t kTileRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 12;
constexpr int64_t kTileColumns = 2 * kLanes;

constexpr int64_t kDepth = 384;
constexpr int64_t kBlockRows = 1056;
constexpr int64_t kBlockColumns = 128;
constexpr int64_t kNarrowColumns = 1024;  // Of a 16-bit result, whose sums wait in fp32.
constexpr int64_t kLeftRoom = kBlockRows * kDepth + kBlock;
constexpr int64_t kRightRoom = kBlockColumns * kDepth + kBlock;

using Four = hn::FixedTag<float, 4>;

template <typename T>
HWY_INLINE void TransposeFour(const T* const* rows, int64_t column, float* to, int64_t stride) {
  const Four four;
  const auto a = Load(rows[0] + column, four);
  const auto b = Load(rows[1] + column, four);
  const auto c = Load(rows[2] + column, four);
  const auto d = Load(rows[3] + column, four);
  const auto low_ab = hn::InterleaveLower(four, a, b);
  const auto low_cd = hn::InterleaveLower(four, c, d);
  const auto high_ab = hn::InterleaveUpper(four, a, b);
  const auto high_cd = hn::InterleaveUpper(four, c, d);
  hn::StoreU(hn::ConcatLowerLower(four, low_cd, low_ab), four, to);
  hn::StoreU(hn::ConcatUpperUpper(four, low_cd, low_ab), four, to + stride);
  hn::StoreU(hn::ConcatLowerLower(four, high_cd, high_ab), four, to + 2 * stride);
  hn::StoreU(hn::ConcatUpperUpper(four, high_cd, high_ab), four, to + 3 * stride);
}

// Packs panels of kRows rows, each column by column. The last panel repeats the last row.
template <typename T, int64_t kRows>
void PackOf(const Matrix from, float* to) {
  const T* const data = static_cast<const T*>(from.data);
  int64_t panel = 0;
  if (from.row_stride == 1) {
    // A few columns at a time, so that memory is read in long runs.
    panel = from.rows / kRows * kRows;
    for (int64_t first = 0; first < from.columns; first += 8) {
      for (int64_t row = 0; row < panel; row += kRows) {
        for (int64_t column = first; column < std::min(first + 8, from.columns); ++column) {
          const T* const source = data + column * from.column_stride + row;
          float* const place = to + row * from.columns + column * kRows;
#pragma GCC unroll 8
          for (int64_t i = 0; i < kRows; i += 4) {
            const int64_t at = std::min(i, kRows - 4);
            hn::StoreU(Load(source + at, Four()), Four(), place + at);
          }
        }
      }
    }
  }
  for (; panel < from.rows; panel += kRows) {
    const T* rows[kRows];
    for (int64_t i = 0; i < kRows; ++i) {
      rows[i] = data + std::min(panel + i, from.rows - 1) * from.row_stride;
    }
    float* place = to + panel * from.columns;
    int64_t column = 0;
    for (; from.column_stride == 1 && column + 4 <= from.columns; column += 4, place += 4 * kRows) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; i += 4) {
        const int64_t at = std::min(i, kRows - 4);
        TransposeFour(rows + at, column, place + at, kRows);
      }
    }
    for (; column < from.columns; ++column) {
      for (const T* row : rows) {
        *place++ = hwy::ConvertScalarTo<float>(row[column * from.column_stride]);
      }
    }
  }
}

template <typename T>
void PackLeft(const Matrix& left, float* to) {
  PackOf<T, kTileRows>(left, to);
}

template <typename T>
void PackRight(const Matrix& right, float* to) {
  PackOf<T, kTileColumns>(right.Transposed(), to);
}

HWY_NOINLINE void MultiplyTile(const float* left, const float* right, int64_t depth, float* out,
                               int64_t stride, bool add) {
  Vector sums[kTileRows][2];
#pragma GCC unroll 12
  for (int64_t i = 0; i < kTileRows; ++i) {
    sums[i][0] = sums[i][1] = hn::Zero(Floats());
    __builtin_prefetch(out + i * stride);
    __builtin_prefetch(out + i * stride + kTileColumns - 1);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, left += kTileRows, right += kTileColumns) {
    const Vector first = Load(right);
    const Vector second = Load(right + kLanes);
#pragma GCC unroll 12
    for (int64_t i = 0; i < kTileRows; ++i) {
      const Vector factor = hn::Set(Floats(), left[i]);
      sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
      sums[i][1] = hn::MulAdd(factor, second, sums[i][1]);
    }
  }
#pragma GCC unroll 12
  for (int64_t i = 0; i < kTileRows; ++i, out += stride) {
    Store(add ? Load(out) + sums[i][0] : sums[i][0], out);
    Store(add ? Load(out + kLanes) + sums[i][1] : sums[i][1], out + kLanes);
  }
}

void MultiplyPacked(const Matrix& out, const float* left, const float* right, int64_t depth,
                    bool add) {
  const int64_t stride = out.row_stride;
  for (int64_t row = 0; row < out.rows; row += kTileRows) {
    for (int64_t column = 0; column < out.columns; column += kTileColumns) {
      float* const place = static_cast<float*>(out.data) + row * stride + column;
      const int64_t rows = std::min(kTileRows, out.rows - row);
      const int64_t columns = std::min(kTileColumns, out.columns - column);
      if (rows == kTileRows && columns == kTileColumns) {
        MultiplyTile(left + row * depth, right + column * depth, depth, place, stride, add);
        continue;
      }
      float tile[kTileRows][kTileColumns];
      MultiplyTile(left + row * depth, right + column * depth, depth, tile[0], kTileColumns, false);
      for (int64_t i = 0; i < rows; ++i) {
        float* const line = place + i * stride;
        for (int64_t j = 0; j < columns; ++j) line[j] = add ? line[j] + tile[i][j] : tile[i][j];
      }
    }
  }
}

// At least one part, and none larger than `most`, which is a multiple of `unit`.
template <typename Function>
HWY_INLINE void ForParts(int64_t size, int64_t unit, int64_t most, const Function& function) {
  const int64_t parts = std::max<int64_t>(1, DivideUp(size, most));
  for (int64_t i = 0; i < parts; ++i) function(EvenPart(size, unit, parts, i));
}

// `out` is fp32, and has at most kBlockRows.
void MultiplyRows(const Matrix& out, const Matrix& left, const Matrix& right, bool add,
                  float* room) {
  ForParts(left.columns, 16, kDepth, [&](Range inner) HWY_ATTR {
    ZEROD_BY_TYPE(left.type, PackLeft, left.Columns(inner), room);
    ForParts(out.columns, kTileColumns, kBlockColumns, [&](Range columns) HWY_ATTR {
      ZEROD_BY_TYPE(right.type, PackRight, right.Rows(inner).Columns(columns), room + kLeftRoom);
      MultiplyPacked(out.Columns(columns), room, room + kLeftRoom, inner.size(),
                     add || inner.begin > 0);
    });
  });
}

template <typename To, typename From>
void ConvertRows(const Matrix to, const Matrix from) {
  for (int64_t row = 0; row < to.rows; ++row) {
    To* const target = static_cast<To*>(to.data) + row * to.row_stride;
    const From* const source = static_cast<const From*>(from.data) + row * from.row_stride;
    ForVectors({0, to.columns}, [&](auto at) HWY_ATTR { at(target, at(source)); });
  }
}

template <typename T>
void ConvertOf(const Matrix& to, const Matrix& from) {
  (to.type == Element::kFp32 ? ConvertRows<float, T> : ConvertRows<T, float>)(to, from);
}

void ConvertLoop(const Matrix& to, const Matrix& from) {
  ZEROD_BY_TYPE(to.type == Element::kFp32 ? from.type : to.type, ConvertOf, to, from);
}

int64_t ProductRoomOf(const Matrix& out) {
  if (out.type == Element::kFp32) return kLeftRoom + kRightRoom;
  return kLeftRoom + kRightRoom +
         std::min(out.rows, kBlockRows) * (std::min(out.columns, kNarrowColumns) + kLanes);
}

void MultiplyLoop(const Matrix& out, const Matrix& left, const Matrix& right, bool add,
                  float* room) {
  ForParts(out.rows, kTileRows, kBlockRows, [&](Range rows) HWY_ATTR {
    if (out.type == Element::kFp32) {
      return MultiplyRows(out.Rows(rows), left.Rows(rows), right, add, room);
    }
    ForParts(out.columns, kTileColumns, kNarrowColumns, [&](Range columns) HWY_ATTR {
      const Matrix part = out.Rows(rows).Columns(columns);
      // The gap keeps a tile's rows in different sets of the cache.
      const Matrix sums{Element::kFp32, room + kLeftRoom + kRightRoom, part.rows, part.columns,
                        part.columns + kLanes};
      if (add) ConvertLoop(sums, part);
      MultiplyRows(sums, left.Rows(rows), right.Columns(columns), add, room);
      ConvertLoop(part, sums);
    });
  });
}

using Words = hn::RebindToUnsigned<Floats>;

HWY_INLINE hn::Vec<Words> Word(uint64_t value) {
  return hn::Set(Words(), static_cast<uint32_t>(value));
}

void SoftmaxLoop(const ScoreRow& given) {
  const ScoreRow row = given;
  const Floats floats;
  // Those before `seen` wrap around, and so are too large as well.
  const auto places = [&](int64_t i)
                          HWY_ATTR { return hn::Iota(Words(), 0) + Word(i - row.seen.begin); };
  const auto scaled = [&](int64_t i) HWY_ATTR {
    return hn::IfThenElse(hn::RebindMask(floats, hn::Lt(places(i), Word(row.seen.size()))),
                          Load(row.scores + i) * hn::Set(floats, row.scale),
                          hn::Set(floats, -std::numeric_limits<float>::infinity()));
  };
  const auto least = Word(static_cast<uint64_t>(row.dropout * 0x1p32));
  const Vector gain = hn::Set(floats, static_cast<float>(1 / (1 - row.dropout)));
  const auto dropped = [&](Vector values, int64_t i) HWY_ATTR {
    if (row.dropout == 0) return values;
    auto bits = (places(i) + Word(row.key)) * Word(0x9e3779b1);
    bits = hn::Xor(hn::Xor(bits, hn::ShiftRight<16>(bits)), Word(row.key >> 32)) * Word(0x85ebca6b);
    bits = hn::Xor(bits, hn::ShiftRight<13>(bits)) * Word(0xc2b2ae35);
    return hn::IfThenZeroElse(
        hn::RebindMask(floats, row.dropout < 1 ? hn::Lt(bits, least) : hn::Eq(bits, bits)),
        values * gain);
  };

  Vector largest = scaled(0);
  for (int64_t i = kLanes; i < row.length; i += kLanes) largest = hn::Max(largest, scaled(i));
  largest = hn::MaxOfLanes(floats, largest);
  Vector total = hn::Zero(floats);
  for (int64_t i = 0; i < row.length; i += kLanes) {
    const Vector power = ExpOrZero(scaled(i) - largest, -50);
    total = total + power;
    Store(power, row.scores + i);
  }
  const Vector inverse = hn::Set(floats, 1) / hn::SumOfLanes(floats, total);

  const auto gradient = [&](int64_t i) HWY_ATTR {
    return hn::IfThenElseZero(hn::RebindMask(floats, hn::Lt(places(i), Word(row.seen.size()))),
                              Load(row.gradients + i));
  };
  Vector mean = hn::Zero(floats);
  for (int64_t i = 0; row.gradients != nullptr && i < row.length; i += kLanes) {
    const Vector kept = dropped(gradient(i), i);
    mean = hn::MulAdd(kept, Load(row.scores + i), mean);
    Store(kept, row.gradients + i);
  }
  mean = hn::SumOfLanes(floats, mean) * inverse;
  for (int64_t i = 0; i < row.length; i += kLanes) {
    const Vector weight = Load(row.scores + i) * inverse;
    Store(dropped(weight, i), row.scores + i);
    if (row.gradients == nullptr) continue;
    Store((Load(row.gradients + i) - mean) * weight * hn::Set(floats, row.scale),
          row.gradients + i);
  }
}

}  // namespace
}  // namespace zerod::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels::cpu {

HWY_EXPORT(ProductRoomOf);
HWY_EXPORT(MultiplyLoop);
HWY_EXPORT(ConvertLoop);
HWY_EXPORT(SoftmaxLoop);

int64_t ProductRoom(const Matrix& out) { return HWY_DYNAMIC_DISPATCH(ProductRoomOf)(out); }

void Multiply(const Matrix& out, const Matrix& left, const Matrix& right, bool add, float* room) {
  HWY_DYNAMIC_DISPATCH(MultiplyLoop)(out, left, right, add, room);
}

void Convert(const Matrix& to, const Matrix& from) { HWY_DYNAMIC_DISPATCH(ConvertLoop)(to, from); }

void Softmax(const ScoreRow& row) { HWY_DYNAMIC_DISPATCH(SoftmaxLoop)(row); }

}  // namespace zerod::kernels::cpu
#endif  // HWY_ONCE
