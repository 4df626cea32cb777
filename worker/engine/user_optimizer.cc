// A torch::optim::Optimizer, run on this rank's piece of each parameter.

#include <ATen/ATen.h>
#include <torch/serialize/archive.h>

#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "worker/comm/check.h"
#include "worker/engine/optimizer.h"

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
      : buckets_(std::move(buckets)), scheduled_(schedule.kind != ScheduleConfig::Kind::kConstant) {
    std::vector<std::vector<at::Tensor>> members(groups.size());
    for (const Bucket* bucket : buckets_) {
      for (const Parameter* parameter : bucket->parameters()) {
        const at::Tensor piece =
            Piece(*parameter, bucket->values()).variable_data().requires_grad_();
        pieces_[parameter] = piece;
        members[parameter->group].push_back(piece);
      }
    }
    optimizer_ = factory({members.begin(), members.end()});
    ZEROD_REQUIRE(optimizer_ && optimizer_->param_groups().size() == groups.size(),
                  "the optimizer factory must return an optimizer over the ", groups.size(),
                  " groups that it is given");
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
              : Piece(*parameter, gradients.sum(bucket)).mul_(decision.gradient_factor);
    }
    for (size_t i = 0; i < lr_scales_.size(); ++i) {
      Options(i).set_lr(decision.lr * lr_scales_[i]);
    }
    optimizer_->step();
    for (Bucket* bucket : buckets_) {
      bucket->CopyToWeights(bucket->owned());
      bucket->Publish();
    }
    return LastRate();
  }

  at::Tensor GetState(const Parameter& parameter, std::string_view key) override {
    c10::IValue value;
    ZEROD_REQUIRE(SavedState(parameter).try_read(std::string(key), value) && value.isTensor() &&
                      value.toTensor().sizes() == pieces_.at(&parameter).sizes(),
                  "the optimizer keeps no tensor '", key, "' with the elements of ",
                  parameter.name);
    return value.toTensor();
  }

  void SetState(const Parameter& parameter, std::string_view key,
                const at::Tensor& value) override {
    const at::Tensor replacement = GetState(parameter, key).copy_(value);
    InputArchive saved = SavedState(parameter);
    OutputArchive changed;
    for (const std::string& name : saved.keys()) {
      c10::IValue entry;
      saved.read(name, entry);
      changed.write(name, name == key ? c10::IValue(replacement) : entry);
    }
    InputArchive input = Reopen(changed);
    State(parameter).serialize(input);
  }

 private:
  torch::optim::OptimizerOptions& Options(size_t group) {
    return optimizer_->param_groups()[group].options();
  }

  // An optimizer need not have a rate.
  double LastRate() {
    try {
      return optimizer_->param_groups().back().options().get_lr();
    } catch (const c10::Error&) {
      return 0;
    }
  }

  torch::optim::OptimizerParamState& State(const Parameter& parameter) {
    const auto found = optimizer_->state().find(pieces_.at(&parameter).unsafeGetTensorImpl());
    ZEROD_REQUIRE(found != optimizer_->state().end(), "the optimizer has no state for ",
                  parameter.name, " yet: it makes that in the parameter's first update");
    return *found->second;
  }

  InputArchive SavedState(const Parameter& parameter) {
    OutputArchive output;
    std::as_const(State(parameter)).serialize(output);
    return Reopen(output);
  }

  std::vector<Bucket*> buckets_;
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
