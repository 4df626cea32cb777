#include "tests/engine/count/counter.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>
#include <string>

#include "engine/comm/communicator.h"
#include "engine/kernels/backends.h"
#include "tests/engine/support/emulator/backend.h"
#include "tests/engine/support/emulator/grid.h"
#include "tests/engine/support/late_device/device.h"
#include "tests/engine/support/late_device/queues.h"

namespace zerod {
namespace {

using kernels::BytesOf;

Count tally;

// A broadcast element is read once.
int64_t BytesIn(const at::Tensor& tensor) {
  int64_t bytes = tensor.element_size();
  for (int64_t i = 0; i < tensor.dim(); ++i) bytes *= tensor.stride(i) == 0 ? 1 : tensor.size(i);
  return bytes;
}

void CountOperation(const std::string& name, const std::vector<at::Tensor>& tensors) {
  ++tally.launches;
  if (name.ends_with("mm") || name.ends_with("mm_")) return;
  if (name == "aten::index_select") {
    tally.bytes += 2 * BytesIn(tensors.back());
    return;
  }
  for (const at::Tensor& tensor : tensors) tally.bytes += BytesIn(tensor);
}

// Only the first kCount results matter. They are like the arguments from kFirst on.
template <int kFirst, int kCount>
void CountedAttention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  ++tally.launches;
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (size_t i = 0; i < op.schema().returns().size(); ++i) {
    const at::Tensor& like = arguments[kFirst + std::min<size_t>(i, kCount - 1)].toTensor();
    stack->emplace_back(at::empty(like.sizes(), like.options()));
  }
}

class CountedKernels : public kernels::Backend {
 public:
  void AddInOrder(const kernels::SumArrays& a) const override {
    tally.bytes += a.numel * (a.count * BytesOf(a.source_type) + (a.overwrite ? 4 : 8));
    cuda_->AddInOrder(a);
  }
  void AddSquares(const kernels::SquareArrays& a) const override {
    tally.bytes += a.numel * BytesOf(a.type);
    cuda_->AddSquares(a);
  }
  void Update(const kernels::UpdateRule& rule, const kernels::UpdateArrays& a) const override {
    tally.bytes += a.numel * (BytesOf(a.gradient_type) + 8 * Given(a.master, a.first, a.second) +
                              BytesOf(a.weights_type) * Given(a.weights) + 4 * Given(a.codes));
    cuda_->Update(rule, a);
  }
  void WidenNf4(const kernels::Nf4Arrays& a) const override {
    tally.bytes += Nf4Bytes(a.numel) + a.numel * BytesOf(a.type);
    cuda_->WidenNf4(a);
  }
  void CrossEntropy(const kernels::LogitArrays& a) const override {
    tally.bytes += a.rows * a.classes * BytesOf(a.type) * Given(a.logits, a.gradient_scale);
    cuda_->CrossEntropy(a);
  }
  bool PacksFp8() const override { return cuda_->PacksFp8(); }
  void RoundToFp8(const kernels::Fp8Arrays& a) const override {
    tally.bytes += a.rows * a.columns * (BytesOf(a.type) + Given(a.values, a.transposed));
    cuda_->RoundToFp8(a);
  }
  void Normalize(const kernels::NormArrays& a) const override {
    tally.bytes += NormBytes(a);
    cuda_->Normalize(a);
  }
  int64_t NormParts(int64_t rows) const override { return cuda_->NormParts(rows); }
  void NormalizeBackward(const kernels::NormArrays& a) const override {
    tally.bytes += NormBytes(a) + NormParts(a.rows) * a.width * (a.centred ? 16 : 8);
    cuda_->NormalizeBackward(a);
  }
  void Activate(const kernels::ActivationArrays& a) const override {
    tally.bytes +=
        a.rows * a.width * BytesOf(a.type) *
        (Given(a.input, a.input_gradient) * (a.gated ? 2 : 1) + Given(a.output, a.gradient));
    cuda_->Activate(a);
  }
  void Rotate(const kernels::RotationArrays& a) const override {
    tally.bytes += a.tokens * a.width * (2 * a.heads * BytesOf(a.type) + 4);
    cuda_->Rotate(a);
  }
  void AddRows(const kernels::RowArrays& a) const override {
    tally.bytes += 3 * a.groups * a.width * BytesOf(a.type);  // If no row has two terms.
    cuda_->AddRows(a);
  }

 private:
  static int64_t Given(const auto*... arrays) { return ((arrays != nullptr ? 1 : 0) + ...); }
  static int64_t NormBytes(const kernels::NormArrays& a) {
    const int64_t arrays = Given(a.input, a.addend, a.sum, a.output, a.gradient);
    return a.rows * (a.width * BytesOf(a.type) * arrays + 8);
  }

  std::unique_ptr<Backend> cuda_ = emulator::MakeBackend(INT32_MAX);
};

class CountedTransport : public Transport {
 public:
  CountedTransport(int size, at::Device device) : size_(size), device_(device) {}

  // From 8 ranks on, it has the most neighbours in the tree that a rank can have.
  int rank() const override { return std::min(2, size_ - 1); }
  int size() const override { return size_; }
  at::Device device() const override { return device_; }

  // The peers send what this rank does. A tree's messages hold that from the start.
  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    if (!device_.is_cpu()) return Done(tally.transfers, std::ssize(sends));
    for (size_t i = 0; i < std::min(sends.size(), receives.size()); ++i) {
      receives[i].data.copy_(sends[i].data);
    }
    return Done(tag == 0 ? tally.agreement_messages : tally.other_messages, std::ssize(sends));
  }
  std::unique_ptr<Transfer> StartAllGather(const at::Tensor&) override {
    return device_.is_cpu() ? nullptr : Done(tally.transfers, 1);
  }
  bool has_reduce_scatter() const override { return !device_.is_cpu() && size_ > 8; }
  std::unique_ptr<Transfer> StartReduceScatter(const at::Tensor&) override {
    return Done(tally.transfers, 1);
  }

 private:
  static std::unique_ptr<Transfer> Done(int64_t& counter, int64_t more) {
    struct Ended : Transfer {
      void Wait() override {}
    };
    counter += more;
    return std::make_unique<Ended>();
  }

  int size_;
  at::Device device_;
};

}  // namespace

void InstallCounter() {
  late::dry_run = CountOperation;
  emulator::dry_launches = &tally.launches;
  late::InstallDevice();
  kernels::SubstituteBackend(late::kDevice.type(),
                             [](c10::Device) -> std::unique_ptr<kernels::Backend> {
                               return std::make_unique<CountedKernels>();
                             });
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__,
                             __LINE__);
  aten.impl("_flash_attention_forward",
            torch::CppFunction::makeFromBoxedFunction<&CountedAttention<0, 1>>());
  aten.impl("_flash_attention_backward",
            torch::CppFunction::makeFromBoxedFunction<&CountedAttention<1, 3>>());
}

World CountedWorld(int size) {
  return World(
      std::make_shared<Communicator>(std::make_unique<CountedTransport>(size, at::kCPU),
                                     std::make_unique<CountedTransport>(size, late::kDevice)),
      0);
}

Count CountOf(const std::function<void()>& work) {
  tally = {.host_waits = -late::Queues::Get().host_waits()};
  work();
  tally.host_waits += late::Queues::Get().host_waits();
  return tally;
}

}  // namespace zerod
