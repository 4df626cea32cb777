// Each operation of the late device queues the CPU's, over aliases of its tensors.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "engine/kernels/backends.h"
#include "engine/kernels/cpu/backend.h"
#include "engine/torch_compat/plain_ops.h"
#include "tests/engine/support/late_device/device.h"
#include "tests/engine/support/late_device/queues.h"

namespace zerod::late {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Point Queue(std::function<void()> work) {
  return Queues::Get().Add(Queues::current, [work = std::move(work)] {
    const PlainOps plain;
    if (dry_run == nullptr) work();
  });
}

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDevice.type()), kKeys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> type, std::optional<at::Layout>,
                        std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDevice.type()), kKeys,
                                           c10::dtype_or_default(type));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is LibTorch's.
const at::Tensor& Resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  if (c10::multiply_integers(sizes) > tensor.numel()) {
    TORCH_CHECK(tensor.numel() == 0, "the late device grows only what is empty");
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(
        at::empty(sizes, tensor.options()).storage());
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// With the host, only a plain copy to or from pinned memory can leave it free to go on.
at::Tensor Copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Point done = Queue([from = Alias(from), to = Alias(to)] { to.copy_(from); });
  if (dry_run != nullptr) {
    dry_run("aten::copy_", {from, to});
    if (to.is_cpu()) Alias(to).zero_();
  }
  const at::Tensor& host = from.is_cpu() ? from : to;
  const bool is_plain = from.dtype() == to.dtype() && host.is_contiguous();
  if (host.is_cpu() && !(non_blocking && is_plain && IsPinned(host.const_data_ptr()))) {
    Queues::Get().WaitOnHost(done);
  }
  return to;
}

bool MayChangeDevice(const at::Tensor&, const at::Tensor&) { return true; }

// The arguments, with what `replace` gives for each tensor of the device.
Stack Replace(const c10::OperatorHandle& op, Stack arguments,
              const std::function<at::Tensor(const at::Tensor&)>& replace) {
  const auto one = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    if (!tensor.is_cpu()) return replace(tensor);
    TORCH_CHECK(tensor.dim() == 0, op.schema().name(), " was given tensors on two devices");
    return tensor.clone();
  };
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = one(argument.toTensor());
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> list = argument.toTensorVector();
      std::ranges::transform(list, list.begin(), one);
      argument = list;
    }
  }
  return arguments;
}

// With `random_state`, if defined, in place of the CPU's. It gets the state afterwards.
Stack RunOnCpu(const c10::OperatorHandle& op, Stack stack, at::Tensor& random_state) {
  at::Generator cpu = at::globalContext().defaultGenerator(at::kCPU);
  const auto swap = [&] {
    if (random_state.defined()) cpu.set_state(std::exchange(random_state, cpu.get_state()));
  };
  swap();
  // Some operations resize their `out` on the way, which an alias cannot do.
  for (size_t i = 0; i < stack.size(); ++i) {
    if (op.schema().arguments()[i].is_out()) stack[i] = at::empty(0, stack[i].toTensor().options());
  }
  op.callBoxed(stack);
  swap();
  return stack;
}

void AnyOperation(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK(!op.hasTag(at::Tag::dynamic_output_shape), "the late device has no ", schema.name());
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  at::Generator generator = at::globalContext().defaultGenerator(kDevice);
  at::Tensor random_state;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) random_state = generator.get_state();

  if (!schema.returns().empty() && schema.returns()[0].type() != c10::TensorType::get()) {
    Queues::Get().WaitOnHost(Queues::Get().End(Queues::current));
    stack->push_back(RunOnCpu(op, Replace(op, arguments, Alias), random_state).at(0));
    return;
  }

  std::vector<at::Tensor> results;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    TORCH_CHECK(alias == nullptr || alias->isWrite(), "the late device has no ", schema.name());
    if (alias != nullptr) results.push_back(arguments[i].toTensor());
  }
  // A rehearsal on zeros shows the results' shapes, and how far the random numbers move on.
  const bool in_place = !results.empty();
  if (!in_place || random_state.defined() || results[0].numel() == 0) {
    const auto zeros = [](const at::Tensor& t) { return at::zeros(t.sizes(), t.scalar_type()); };
    at::Tensor next_state = random_state;
    const Stack shapes = RunOnCpu(op, Replace(op, arguments, zeros), next_state);
    if (next_state.defined()) generator.set_state(next_state);
    for (size_t i = 0; i < shapes.size(); ++i) {
      const at::Tensor& shape = shapes[i].toTensor();
      if (!in_place) results.push_back(at::empty(0, shape.options().device(kDevice)));
      Resize(results[i], shape.sizes(), std::nullopt);
    }
  }

  if (dry_run != nullptr) {
    std::vector<at::Tensor> tensors;
    Replace(op, arguments, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
    const bool overwrites = schema.arguments().back().is_out() || schema.name() == "aten::zero_" ||
                            schema.name() == "aten::fill_";
    if (!overwrites) tensors.insert(tensors.end(), results.begin(), results.end());
    dry_run(schema.name(), tensors);
  }
  std::vector<at::Tensor> places;
  if (!in_place || schema.arguments().back().is_out()) {
    std::ranges::transform(results, std::back_inserter(places), Alias);
  }
  Queue([op, aliases = Replace(op, arguments, Alias), places, random_state]() mutable {
    const Stack values = RunOnCpu(op, aliases, random_state);
    for (size_t i = 0; i < places.size(); ++i) places[i].copy_(values[i].toTensor());
  });
  results.resize(schema.returns().size());
  stack->insert(stack->end(), results.begin(), results.end());
}

class Kernels : public kernels::Backend {
 public:
  void AddInOrder(const kernels::SumArrays& a) const override { Run(&Backend::AddInOrder, a); }
  void AddSquares(const kernels::SquareArrays& a) const override { Run(&Backend::AddSquares, a); }
  void Update(const kernels::UpdateRule& rule, const kernels::UpdateArrays& a) const override {
    Run(&Backend::Update, rule, a);
  }
  void WidenNf4(const kernels::Nf4Arrays& a) const override { Run(&Backend::WidenNf4, a); }
  void CrossEntropy(const kernels::LogitArrays& a) const override {
    Run(&Backend::CrossEntropy, a);
  }
  bool PacksFp8() const override { return kernels::cpu::MakeBackend()->PacksFp8(); }
  void RoundToFp8(const kernels::Fp8Arrays& a) const override { Run(&Backend::RoundToFp8, a); }
  void Normalize(const kernels::NormArrays& a) const override { Run(&Backend::Normalize, a); }
  int64_t NormParts(int64_t rows) const override {
    return kernels::cpu::MakeBackend()->NormParts(rows);
  }
  void NormalizeBackward(const kernels::NormArrays& a) const override {
    Run(&Backend::NormalizeBackward, a);
  }
  void Activate(const kernels::ActivationArrays& a) const override { Run(&Backend::Activate, a); }
  void Rotate(const kernels::RotationArrays& a) const override { Run(&Backend::Rotate, a); }
  void AddRows(const kernels::RowArrays& a) const override { Run(&Backend::AddRows, a); }

 private:
  template <typename... Arguments>
  static void Run(void (Backend::*kernel)(const Arguments&...) const,
                  const Arguments&... arguments) {
    Queue([=] { (*kernels::cpu::MakeBackend().*kernel)(arguments...); });
  }
};

}  // namespace

void InstallOperations() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;
  static torch::Library any(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  any.fallback(torch::CppFunction::makeFromBoxedFunction<&AnyOperation>());
  static torch::Library aten(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  aten.impl("empty.memory_format", &Empty);
  aten.impl("empty_strided", &EmptyStrided);
  aten.impl("resize_", &Resize);
  aten.impl("_copy_from", &Copy);
  aten.impl("_has_compatible_shallow_copy_type", &MayChangeDevice);
  aten.impl("as_strided", &at::native::as_strided_tensorimpl);
  aten.impl("view", &at::native::view);
  aten.impl("_reshape_alias", &at::native::_reshape_alias);
  kernels::SubstituteBackend(kDevice.type(), [](c10::Device) -> std::unique_ptr<kernels::Backend> {
    return std::make_unique<Kernels>();
  });
}

}  // namespace zerod::late
