// A torch::optim::Optimizer, run on this rank's piece of each parameter.

#include <ATen/ATen.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/serialize/archive.h>

#include <optional>
#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "engine/check.h"
#include "engine/zero/optimizer.h"

namespace zerod {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

// An archive is the only way into the state of an optimizer of unknown class.
InputArchive Reopen(OutputArchive& output) {
  std::stringstream bytes;
  output.save_to(bytes);
  InputArchive input;
  input.load_from(bytes);
  return input;
}

class UserOptimizer : public Optimizer {
 public:
  UserOptimizer(std::vector<Bucket*> buckets, const std::vector<ParameterGroup>& groups,
                const OptimizerFactory& factory, const ScheduleConfig& schedule)
      : buckets_(std::move(buckets)),
        factory_(factory),
        schedule_(schedule),
        scheduled_(schedule.kind != ScheduleConfig::Kind::kConstant || !schedule.relative) {
    std::vector<std::vector<at::Tensor>> members(groups.size());
    for (const Bucket* bucket : buckets_) {
      for (const Parameter* parameter : bucket->parameters()) {
        const at::Tensor piece =
            Piece(*parameter, bucket->values()).memory().variable_data().requires_grad_();
        pieces_[parameter] = piece;
        members[parameter->group].push_back(piece);
      }
    }
    optimizer_ = factory({members.begin(), members.end()});
    ZEROD_REQUIRE(optimizer_ && optimizer_->param_groups().size() == groups.size(),
                  "the optimizer factory must return an optimizer over the ", groups.size(),
                  " groups that it is given");
    makes_state_up_front_ = !optimizer_->state().empty();
    for (size_t i = 0; i < groups.size(); ++i) {
      ZEROD_REQUIRE(std::ranges::equal(optimizer_->param_groups()[i].params(), members[i],
                                       [](const auto& a, const auto& b) { return a.is_same(b); }),
                    "the optimizer factory must use the tensors that it is given, and not the "
                    "module's parameters");
      if (!scheduled_ && groups[i].lr_scale == 1) continue;
      const double rate = groups[i].lr_scale * (schedule.relative ? Options(i).get_lr() : 1);
      if (scheduled_) {
        lr_scales_.push_back(rate);
      } else {
        Options(i).set_lr(rate);
      }
    }
  }

  double Step(const StepDecision& decision, const GradientReducer& gradients) override {
    for (const auto& [parameter, piece] : pieces_) {
      const Bucket& bucket = *parameter->bucket;
      piece.mutable_grad() =
          !parameter->used
              ? at::Tensor()
              : Piece(*parameter, gradients.sum(bucket)).memory().mul_(decision.gradient_factor);
    }
    for (size_t i = 0; i < lr_scales_.size(); ++i) {
      Options(i).set_lr(decision.lr * lr_scales_[i]);
    }
    if (const std::optional<Betas> betas = ScheduledBetas(schedule_, decision.next.applied - 1)) {
      SetBetas<torch::optim::AdamOptions>(*betas);
      SetBetas<torch::optim::AdamWOptions>(*betas);
    }
    optimizer_->step();
    // Or the sums would stay through the next backward.
    for (const auto& [parameter, piece] : pieces_) piece.mutable_grad().reset();
    for (Bucket* bucket : buckets_) bucket->Republish();
    return LastRate();
  }

  torch::optim::Optimizer* users() override { return optimizer_.get(); }

  void SetState(const Parameter& parameter, std::string_view key,
                const at::Tensor& value) override {
    Saved state = Save(parameter);
    state.slots[std::string(key)] = GetState(parameter, key).memory().copy_(value);
    Restore(pieces_.at(&parameter), state);
  }

  Saved Save(const Parameter& parameter) override { return StateOf(pieces_.at(&parameter)); }

  void RequireLoadable(const Parameter& parameter, const CheckpointTensor& entry) override {
    std::set<std::string> slots;
    for (const auto& [slot, tensor] : SpecimenOf(parameter).saved.slots) slots.insert(slot);
    RequireSlots(entry, slots);
  }

  void Load(const Parameter& parameter, const CheckpointTensor& entry,
            const SlotReader& read) override {
    const at::Tensor& piece = pieces_.at(&parameter);
    auto& states = optimizer_->state();
    Saved state = SpecimenOf(parameter).saved;
    const bool has_state = entry.slots.size() > 1;
    if (!SpecimenOf(parameter).state || (!has_state && !makes_state_up_front_)) {
      states.erase(piece.unsafeGetTensorImpl());
      return;
    }
    for (auto& [slot, tensor] : state.slots) {
      tensor = at::zeros_like(piece);
      if (has_state) read(slot, tensor);
    }
    for (auto& [name, scalar] : state.scalars) {
      scalar = has_state && entry.scalars.contains(name) ? entry.scalars.at(name) : int64_t{0};
    }
    states[piece.unsafeGetTensorImpl()] = SpecimenOf(parameter).state->clone();
    Restore(piece, state);
  }

 private:
  torch::optim::OptimizerOptions& Options(size_t group) {
    return optimizer_->param_groups()[group].options();
  }

  template <typename WithBetas>
  void SetBetas(Betas betas) {
    for (torch::optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      auto* options = dynamic_cast<WithBetas*>(&group.options());
      if (options != nullptr) options->betas({betas.beta1, betas.beta2});
    }
  }

  // An optimizer need not have a rate.
  double LastRate() {
    try {
      return optimizer_->param_groups().back().options().get_lr();
    } catch (const c10::Error&) {
      return 0;
    }
  }

  static Saved Unpack(const torch::optim::OptimizerParamState& state, const at::Tensor& piece) {
    OutputArchive output;
    state.serialize(output);
    InputArchive input = Reopen(output);
    Saved saved;
    for (const std::string& key : input.keys()) {
      c10::IValue value;
      input.read(key, value);
      if (value.isInt()) {
        saved.scalars[key] = value.toInt();
      } else if (value.isDouble()) {
        saved.scalars[key] = value.toDouble();
      } else {
        ZEROD_REQUIRE(value.isTensor() && value.toTensor().sizes() == piece.sizes(),
                      "the optimizer's state '", key,
                      "' is neither a number nor a tensor with an element for each weight");
        saved.slots[key] = value.toTensor();
      }
    }
    return saved;
  }

  Saved StateOf(const at::Tensor& piece) {
    const auto found = optimizer_->state().find(piece.unsafeGetTensorImpl());
    return found == optimizer_->state().end() ? Saved() : Unpack(*found->second, piece);
  }

  void Restore(const at::Tensor& piece, const Saved& state) {
    OutputArchive output;
    for (const auto& [slot, tensor] : state.slots) output.write(slot, c10::IValue(tensor.memory()));
    for (const auto& [name, scalar] : state.scalars) {
      output.write(name, std::visit([](auto number) { return c10::IValue(number); }, scalar));
    }
    InputArchive input = Reopen(output);
    optimizer_->state().at(piece.unsafeGetTensorImpl())->serialize(input);
  }

  // An optimizer makes a state only by updating, so a second instance updates one stand-in weight
  // in each group. That shows which class and slots a parameter's state has.
  struct Specimen {
    std::unique_ptr<torch::optim::OptimizerParamState> state;  // Null if there is none.
    Saved saved;
  };
  const Specimen& SpecimenOf(const Parameter& parameter) {
    if (!specimens_.empty()) return specimens_[parameter.group];
    std::vector<std::vector<at::Tensor>> weights(optimizer_->param_groups().size());
    for (std::vector<at::Tensor>& group : weights) {
      group = {at::ones(1, at::kFloat).requires_grad_()};
      group[0].mutable_grad() = at::ones(1, at::kFloat);
    }
    const std::unique_ptr<torch::optim::Optimizer> probe =
        factory_({weights.begin(), weights.end()});
    probe->step();
    for (const std::vector<at::Tensor>& group : weights) {
      Specimen& specimen =
          specimens_.emplace_back(std::move(probe->state()[group[0].unsafeGetTensorImpl()]));
      if (specimen.state) specimen.saved = Unpack(*specimen.state, group[0]);
    }
    return specimens_[parameter.group];
  }

  std::vector<Bucket*> buckets_;
  OptimizerFactory factory_;
  ScheduleConfig schedule_;
  bool makes_state_up_front_ = false;  // In its constructor, as Adagrad does.
  std::vector<Specimen> specimens_;    // By group.
  bool scheduled_;
  std::vector<double> lr_scales_;  // By group, if there is a schedule.
  std::unordered_map<const Parameter*, at::Tensor> pieces_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

std::unique_ptr<Optimizer> MakeUserOptimizer(std::vector<Bucket*> buckets,
                                             const std::vector<ParameterGroup>& groups,
                                             const OptimizerFactory& factory,
                                             const ScheduleConfig& schedule) {
  return std::make_unique<UserOptimizer>(std::move(buckets), groups, factory, schedule);
}

}  // namespace zerod
