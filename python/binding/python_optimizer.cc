#include "python/binding/python_optimizer.h"

#include <ATen/ATen.h>
#include <torch/csrc/utils/pybind.h>

#include <map>
#include <set>
#include <string>
#include <utility>

namespace zerod::python {
namespace {

class PythonOptimizer : public Optimizer {
 public:
  PythonOptimizer(std::vector<Bucket*> buckets, Held update)
      : buckets_(std::move(buckets)), update_(std::move(update)) {
    std::vector<std::pair<at::Tensor, at::Tensor>> pieces;
    for (const Bucket* bucket : buckets_) {
      for (const Parameter* parameter : bucket->parameters()) {
        pieces.emplace_back(parameter->tensor,
                            Piece(*parameter, bucket->values()).memory().variable_data());
      }
    }
    Call<void>("take_pieces", pieces);
  }

  double Step(const StepDecision& decision, const GradientReducer& gradients) override {
    std::vector<std::pair<at::Tensor, at::Tensor>> given;
    for (const Bucket* bucket : buckets_) {
      for (const Parameter* parameter : bucket->parameters()) {
        if (!parameter->used) continue;
        given.emplace_back(
            parameter->tensor,
            Piece(*parameter, gradients.sum(*bucket)).memory().mul_(decision.gradient_factor));
      }
    }
    Call<void>("step", given);
    for (Bucket* bucket : buckets_) bucket->Republish();
    return decision.lr;
  }

  Saved Save(const Parameter& parameter) override {
    const auto [slots, scalars] =
        Call<std::pair<Slots, decltype(Saved::scalars)>>("save", parameter.tensor);
    return {{slots.begin(), slots.end()}, scalars};
  }

  void RequireLoadable(const Parameter& parameter, const CheckpointTensor& entry) override {
    RequireSlots(entry, Call<std::set<std::string>>("slots", parameter.tensor));
  }

  void Load(const Parameter& parameter, const CheckpointTensor& entry,
            const SlotReader& read) override {
    Slots slots;
    for (const auto& [slot, type] : entry.slots) {
      if (slot == kValueSlot) continue;
      read(slot,
           slots[slot] = at::empty_like(Piece(parameter, parameter.bucket->values()).memory()));
    }
    Call<void>("load", parameter.tensor, slots, entry.scalars);
  }

 private:
  using Slots = std::map<std::string, at::Tensor>;

  template <typename Result, typename... Args>
  Result Call(const char* method, const Args&... args) {
    const py::gil_scoped_acquire gil;
    return update_->attr(method)(args...).template cast<Result>();
  }

  std::vector<Bucket*> buckets_;
  Held update_;
};

}  // namespace

std::unique_ptr<Optimizer> MakePythonOptimizer(std::vector<Bucket*> buckets, Held update) {
  return std::make_unique<PythonOptimizer>(std::move(buckets), std::move(update));
}

}  // namespace zerod::python
