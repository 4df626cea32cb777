// Linked into a copy of zerod-selftest, this replaces the CPU's kernels with wrappers. Those that
// the variable WRONG lists, between spaces, have a fault of the kind that a real kernel could have.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>
#include <utility>

#include "engine/kernels/backends.h"
#include "engine/kernels/cpu/backend.h"

namespace zerod::kernels {
namespace {

bool Wrong(const std::string& name) {
  const char* list = std::getenv("WRONG");
  return list != nullptr &&
         (" " + std::string(list) + " ").find(" " + name + " ") != std::string::npos;
}

// Read before the sandbox hides it.
const bool kIsSecondWorker = [] {
  std::string command;
  std::getline(std::ifstream("/proc/self/cmdline"), command);
  return command.find(R"("rank":1)") != std::string::npos;
}();

class WrongBackend : public Backend {
 public:
  void AddInOrder(const SumArrays& arrays) const override {
    while (Wrong("hang")) pause();
    SumArrays changed = arrays;
    if (Wrong("AddInOrder")) std::swap(changed.sources[0], changed.sources[arrays.count - 1]);
    right_->AddInOrder(changed);
  }

  void AddSquares(const SquareArrays& arrays) const override {
    SquareArrays changed = arrays;
    if (Wrong("AddSquares")) changed.numel -= 128;
    right_->AddSquares(changed);
  }

  void Update(const UpdateRule& rule, const UpdateArrays& arrays) const override {
    if (Wrong("crash") && kIsSecondWorker) std::raise(SIGKILL);
    right_->Update(rule, arrays);
    // Which element that is depends on the shards.
    if (Wrong("Update") && arrays.numel > 0) arrays.master[0] += 1e-5f;
  }

  void WidenNf4(const Nf4Arrays& arrays) const override {
    Nf4Arrays changed = arrays;
    if (Wrong("WidenNf4")) changed.numel -= kBlock;
    right_->WidenNf4(changed);
  }

  void CrossEntropy(const LogitArrays& arrays) const override {
    LogitArrays changed = arrays;
    if (Wrong("CrossEntropy")) changed.stride = arrays.classes;
    right_->CrossEntropy(changed);
  }

  bool PacksFp8() const override { return right_->PacksFp8(); }

  void RoundToFp8(const Fp8Arrays& arrays) const override {
    Fp8Arrays changed = arrays;
    if (Wrong("RoundToFp8")) changed.e4m3 = true;
    right_->RoundToFp8(changed);
  }

  void Normalize(const NormArrays& arrays) const override {
    NormArrays changed = arrays;
    if (Wrong("Normalize")) changed.eps = 0;
    right_->Normalize(changed);
  }

  int64_t NormParts(int64_t rows) const override { return right_->NormParts(rows); }

  void NormalizeBackward(const NormArrays& arrays) const override {
    NormArrays changed = arrays;
    if (Wrong("NormalizeBackward")) changed.gradient = arrays.input;
    right_->NormalizeBackward(changed);
  }

  void Activate(const ActivationArrays& arrays) const override {
    ActivationArrays changed = arrays;
    if (Wrong("Activate")) changed.unit.linear *= 1.001f;
    right_->Activate(changed);
  }

  void Rotate(const RotationArrays& arrays) const override {
    RotationArrays changed = arrays;
    if (Wrong("Rotate")) changed.direction = 1;
    right_->Rotate(changed);
  }

  void AddRows(const RowArrays& arrays) const override {
    RowArrays changed = arrays;
    if (Wrong("AddRows")) --changed.groups;
    right_->AddRows(changed);
  }

 private:
  std::unique_ptr<Backend> right_ = cpu::MakeBackend();
};

[[gnu::constructor]] void Install() {
  SubstituteBackend(c10::kCPU, [](c10::Device) -> std::unique_ptr<Backend> {
    return std::make_unique<WrongBackend>();
  });
}

}  // namespace
}  // namespace zerod::kernels
