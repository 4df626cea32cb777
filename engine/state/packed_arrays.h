// Arrays of numbers over what holds them in fewer bits. A write rounds. Writing what was read
// changes nothing.

#ifndef ZEROD_ENGINE_STATE_PACKED_ARRAYS_H_
#define ZEROD_ENGINE_STATE_PACKED_ARRAYS_H_

#include "engine/state/flat_array.h"

namespace zerod {

// In fp32. See kernels/nf4.h.
FlatArray Nf4Array(const FlatArray& packed);

// One of Adam's moments, in bf16. See kernels/packed_moments.h.
FlatArray PackedMoment(const FlatArray& codes, const FlatArray& tops, bool second);

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_PACKED_ARRAYS_H_
