// A weight as bitsandbytes saves it in 4 bits, in NF4 or FP4. Beside NAME, which has two codes in
// each byte, lie NAME.quant_map with the codes' values, NAME.absmax with a factor for each block,
// and NAME.quant_state.bitsandbytes__nf4 (or fp4), which is JSON. With double quantization, the
// factors are codes of 8 bits in their turn, of NAME.nested_quant_map and NAME.nested_absmax.

#ifndef ZEROD_MODELS_HF_FOUR_BIT_WEIGHT_H_
#define ZEROD_MODELS_HF_FOUR_BIT_WEIGHT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/safetensors.h"

namespace zerod {

struct TensorInFile {
  std::shared_ptr<const File> file;
  StoredTensor tensor;
};

class FourBitWeight {
 public:
  // If `name` is such a weight, takes its companions out of `tensors`.
  static absl::StatusOr<std::optional<FourBitWeight>> Take(
      const std::string& name, std::map<std::string, TensorInFile>& tensors);

  // With the type and the shape that it had before.
  const StoredTensor& original() const { return original_; }
  absl::Status Read(int64_t offset, std::span<float> out) const;

 private:
  // Of the blocks from `first` on.
  absl::Status ReadFactors(int64_t first, std::span<float> out) const;

  StoredTensor original_;
  TensorInFile codes_;
  TensorInFile factors_;
  std::vector<float> values_;
  int64_t block_ = 0;
  // With double quantization.
  TensorInFile outer_factors_;
  std::vector<float> factor_values_;
  int64_t outer_block_ = 0;
  float factor_offset_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_FOUR_BIT_WEIGHT_H_
