// Finds the tensors in a module's arguments and results.

#ifndef ZEROD_TENSOR_TREE_H_
#define ZEROD_TENSOR_TREE_H_

#include <ATen/core/Tensor.h>

#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <vector>

namespace zerod::internal {

template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

// Looks into optionals, tuples, pairs and containers, and into a class of the user's own if it has
// a member `auto tensors() { return std::tie(a, b); }`. With `kStrict`, a class that could hide a
// tensor does not compile.
template <bool kStrict, typename T>
void FindTensors(T& value, std::vector<at::Tensor*>& found) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) found.push_back(&value);
  } else if constexpr (Optional<T>) {
    if (value) FindTensors<kStrict>(*value, found);
  } else if constexpr (requires { value.tensors(); }) {
    auto members = value.tensors();
    FindTensors<kStrict>(members, found);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... parts) { (FindTensors<kStrict>(parts, found), ...); }, value);
  } else if constexpr (std::ranges::range<T>) {
    for (auto&& part : value) FindTensors<kStrict>(part, found);
  } else {
    static_assert(!kStrict || std::is_trivially_copyable_v<T>,
                  "zerod must see the tensors in this result: give this class a member "
                  "`auto tensors() { return std::tie(a, b); }`");
  }
}

}  // namespace zerod::internal

#endif  // ZEROD_TENSOR_TREE_H_
