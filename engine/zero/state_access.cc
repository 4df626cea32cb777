// Unsharded values of what is sharded: the engine's getters and setters, and GatherScope.

#include <ATen/ATen.h>

#include <algorithm>
#include <exception>

#include "engine/check.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/engine_core.h"
#include "zerod/engine.h"

namespace zerod {
namespace {

at::Tensor AssembleUnsharded(EngineCore& core, const std::string& what, const Parameter& parameter,
                             const FlatArray& piece) {
  const at::Tensor out =
      at::empty(parameter.range.size(), at::device(core.world().device()).dtype(at::kFloat));
  parameter.bucket->Assemble(what, parameter, piece, 0, out);
  return out.view(parameter.shape);
}

// Rank 0's `value` on this rank's owned elements, in fp32.
at::Tensor Distribute(EngineCore& core, const std::string& what, const Parameter& parameter,
                      const at::Tensor& value) {
  ZEROD_REQUIRE(value.defined() && value.sizes() == parameter.shape, "cannot set ", what,
                parameter.name, ", of shape ", at::IntArrayRef(parameter.shape),
                ", to a value of shape ", value.sizes());
  const at::Tensor unsharded =
      at::empty(value.sizes(), at::device(core.world().device()).dtype(at::kFloat))
          .copy_(value)
          .view(-1);
  core.resources().communicator.Broadcast("set " + what + parameter.name, unsharded, 0).Wait();
  const Range part = OwnedPart(parameter);
  return part.empty() ? unsharded.narrow(0, 0, 0) : Slice(unsharded, parameter.range, part);
}

}  // namespace

at::Tensor EngineBase::GetParameter(const at::Tensor& parameter) {
  const PlainOps plain;
  const Parameter& found = core_->model().Find(parameter);
  return AssembleUnsharded(*core_, "", found, Piece(found, found.bucket->values()));
}

void EngineBase::ReadParameter(const at::Tensor& parameter, int64_t offset, const at::Tensor& out) {
  const Parameter& found = core_->model().Find(parameter);
  ZEROD_REQUIRE(out.dim() == 1 && out.is_contiguous() && out.scalar_type() == at::kFloat,
                "ReadParameter() fills a flat, contiguous fp32 tensor");
  ZEROD_REQUIRE(offset >= 0 && offset <= found.range.size() - out.numel(), "cannot read ",
                out.numel(), " elements at ", offset, " of ", found.name, ", which has ",
                found.range.size());
  const PlainOps plain;
  found.bucket->Assemble("", found, Piece(found, found.bucket->values()), offset, out);
}

void EngineBase::SetParameter(const at::Tensor& parameter, const at::Tensor& value) {
  const PlainOps plain;
  core_->BeginWrite();
  const Parameter& found = core_->model().Find(parameter);
  Piece(found, found.bucket->values()).CopyFrom(Distribute(*core_, "", found, value));
  core_->scheduler()->Settle();
  found.bucket->Republish();
}

at::Tensor EngineBase::GetGradient(const at::Tensor& parameter) {
  const PlainOps plain;
  const Parameter& found = core_->model().Find(parameter);
  return AssembleUnsharded(*core_, "the gradient of ", found,
                           Piece(found, core_->GradientSum(found)))
      .div_(loss_scale());
}

void EngineBase::SetGradient(const at::Tensor& parameter, const at::Tensor& value) {
  const PlainOps plain;
  Parameter& found = core_->model().Find(parameter);
  const FlatArray piece = Piece(found, core_->GradientSum(found));
  piece.CopyFrom(Distribute(*core_, "the gradient of ", found, value).mul_(loss_scale()));
  found.used = true;
  core_->MarkPoisoned(found, !value.isfinite().all().item<bool>());
}

at::Tensor EngineBase::GetOptimizerState(const at::Tensor& parameter, std::string_view key) {
  const PlainOps plain;
  const Parameter& found = core_->model().Find(parameter);
  return AssembleUnsharded(*core_, c10::str(key, " of "), found,
                           core_->OptimizerOf(found).GetState(found, key));
}

void EngineBase::SetOptimizerState(const at::Tensor& parameter, std::string_view key,
                                   const at::Tensor& value) {
  const PlainOps plain;
  const Parameter& found = core_->model().Find(parameter);
  core_->BeginWrite();
  core_->OptimizerOf(found).SetState(found, key,
                                     Distribute(*core_, c10::str(key, " of "), found, value));
}

struct GatherScope::State {
  EngineCore& core;
  Access access;
  std::vector<Parameter*> parameters;
  std::vector<Bucket*> buckets;
  int exceptions = std::uncaught_exceptions();

  ~State() {
    for (Bucket* bucket : buckets) bucket->Unpin();
    if (std::uncaught_exceptions() == exceptions) core.resources().outgoing.Trim();
  }

  // The name of a gathered parameter that was changed without leave, or nothing.
  std::string FindStrayWrite() const {
    for (const Bucket* bucket : buckets) {
      for (const Parameter* parameter : bucket->parameters()) {
        const bool allowed = access == Access::kWrite && std::ranges::count(parameters, parameter);
        if (!allowed && !bucket->IsUntouched(*parameter)) {
          return parameter->name;
        }
      }
    }
    return "";
  }

  void WriteBack() {
    for (const Parameter* parameter : parameters) core.ShareWeights(*parameter, /*root=*/0);
    core.scheduler()->Settle();
    for (Bucket* bucket : buckets) bucket->Republish();
  }
};

GatherScope::GatherScope(EngineBase& engine, const std::vector<at::Tensor>& parameters,
                         Access access)
    : state_(std::make_unique<State>(engine.core(), access)) {
  const PlainOps plain;
  if (access == Access::kWrite) state_->core.BeginWrite();
  for (const at::Tensor& tensor : parameters) {
    state_->parameters.push_back(&state_->core.model().Find(tensor));
  }
  for (const Parameter* parameter : state_->parameters) {
    if (std::ranges::count(state_->buckets, parameter->bucket) > 0) continue;
    parameter->bucket->Pin();
    state_->buckets.push_back(parameter->bucket);
  }
}

GatherScope::~GatherScope() noexcept(false) {
  if (std::uncaught_exceptions() > state_->exceptions) return;
  const PlainOps plain;
  const std::string stray = state_->FindStrayWrite();
  if (state_->access == Access::kWrite) state_->WriteBack();
  ZEROD_REQUIRE(stray.empty(), stray,
                " was changed inside a GatherScope that does not list it with Access::kWrite");
}

}  // namespace zerod
