// Units: the parts of a module that are gathered and released together.

#ifndef ZEROD_UNIT_H_
#define ZEROD_UNIT_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "zerod/tensor_tree.h"

namespace zerod {
namespace internal {

class Scheduler;

// The part of a unit that does not depend on its module's class.
class UnitBase {
 public:
  virtual ~UnitBase() = default;

  // Runs `function` with this unit's parameters gathered, and returns its result. At stage 3 it is
  // collective. Every tensor that leaves the unit and needs a gradient must be in that result,
  // which is how backward finds its way back in. With no engine, it only runs `function`.
  template <typename Function>
  auto Run(Function&& function) {
    using Result = std::decay_t<std::invoke_result_t<Function>>;
    if constexpr (std::is_void_v<Result>) {
      RunErased([&](std::vector<at::Tensor*>&) { function(); });
    } else {
      std::optional<Result> result;
      RunErased([&](std::vector<at::Tensor*>& outputs) {
        FindTensors<true>(result.emplace(function()), outputs);
      });
      return Result(*std::move(result));
    }
  }

  bool bound() const { return !scheduler_.expired(); }
  void Bind(std::weak_ptr<Scheduler> scheduler, int index);

 private:
  void RunErased(const std::function<void(std::vector<at::Tensor*>&)>& function);

  std::weak_ptr<Scheduler> scheduler_;
  int index_ = 0;
};

void OnUnitConstructed(torch::nn::Module& module);

// Gives a unit the exact signature of its module's forward(), which nn::Sequential needs. An
// overloaded or generic forward() is passed through as a template.
template <typename Impl, typename Forward = void>
class UnitForward : public Impl, public UnitBase {
 public:
  using Impl::Impl;
  UnitForward() = default;
  template <typename Plain>
  UnitForward(std::in_place_t, Plain&& plain) : Impl(std::forward<Plain>(plain)) {}
  template <typename... Args>
  auto forward(Args&&... args) {
    return Run([&] { return Impl::forward(std::forward<Args>(args)...); });
  }
};

template <typename Impl, typename Result, typename... Args>
class UnitForward<Impl, Result(Args...)> : public Impl, public UnitBase {
 public:
  using Impl::Impl;
  UnitForward() = default;
  template <typename Plain>
  UnitForward(std::in_place_t, Plain&& plain) : Impl(std::forward<Plain>(plain)) {}
  Result forward(Args... args) {  // NOLINT(modernize-use-override): Impl's need not be virtual.
    return Run([&] { return Impl::forward(std::forward<Args>(args)...); });
  }
};

template <typename Class, typename Result, typename... Args>
std::type_identity<Result(Args...)> SignatureOf(Result (Class::*)(Args...));
template <typename Class, typename Result, typename... Args>
std::type_identity<Result(Args...)> SignatureOf(Result (Class::*)(Args...) const);
template <typename Impl>
auto ForwardSignature(int) -> decltype(SignatureOf(&Impl::forward));
template <typename Impl>
std::type_identity<void> ForwardSignature(...);

template <typename Impl>
using UnitOf = UnitForward<Impl, typename decltype(ForwardSignature<Impl>(0))::type>;

}  // namespace internal

// The module `Impl`, marked as a unit: its parameters are gathered, released and reduced together.
// It has the constructors, members and parameter names of `Impl`.
//
//   block = register_module("block", zerod::MakeUnit<BlockImpl>(width));
//   x = block->forward(x);
//   y = block->Run([&] { return block->Decode(x); });   // Any other method, or default arguments.
//
// Call it as a Unit (in a ModuleList, `as<zerod::Unit<BlockImpl>>()`): forward() is not virtual.
// Units nest and may share parameters. Parameters in no unit form one, which Engine::Forward runs.
template <typename Impl>
class Unit : public internal::UnitOf<Impl> {
 public:
  template <typename... Args>
  explicit Unit(Args&&... args) : internal::UnitOf<Impl>(std::forward<Args>(args)...) {
    internal::OnUnitConstructed(*this);
  }

  // If `Impl` can be cloned, the clone is a unit too, and belongs to no engine.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override {
    std::shared_ptr<torch::nn::Module> copy = Impl::clone(device);
    if constexpr (std::is_base_of_v<torch::nn::Cloneable<Impl>, Impl>) {
      return std::make_shared<Unit>(std::in_place, std::move(dynamic_cast<Impl&>(*copy)));
    }
    return copy;
  }
};

template <typename Impl, typename... Args>
std::shared_ptr<Unit<Impl>> MakeUnit(Args&&... args) {
  return std::make_shared<Unit<Impl>>(std::forward<Args>(args)...);
}

}  // namespace zerod

#endif  // ZEROD_UNIT_H_
