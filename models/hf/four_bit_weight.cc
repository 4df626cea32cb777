#include "models/hf/four_bit_weight.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/config/flat_json.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

int64_t BytesIn(const TensorInFile& stored) {
  return stored.tensor.numel() * ElementBytes(stored.tensor.dtype);
}

bool Holds(const TensorInFile& stored, std::string_view dtype, int64_t count) {
  return stored.file && stored.tensor.dtype == dtype && stored.tensor.numel() == count;
}

absl::Status ReadCodes(const TensorInFile& stored, int64_t first, std::span<uint8_t> out) {
  return stored.file->ReadAt(stored.tensor.file_offset + first, AsWritableBytes(out));
}

}  // namespace

absl::StatusOr<std::optional<FourBitWeight>> FourBitWeight::Take(
    const std::string& name, std::map<std::string, TensorInFile>& tensors) {
  const auto take = [&](std::string_view suffix) {
    const auto node = tensors.extract(absl::StrCat(name, ".", suffix));
    return node.empty() ? TensorInFile() : node.mapped();
  };
  if (!tensors.contains(name)) return std::nullopt;
  TensorInFile state = take("quant_state.bitsandbytes__nf4");
  if (!state.file) state = take("quant_state.bitsandbytes__fp4");
  if (!state.file) return std::nullopt;
  const auto bad = [&](std::string_view what) {
    return absl::InvalidArgumentError(absl::StrCat(state.file->path().native(), ": ", name,
                                                   " is in 4 bits, but its ", what,
                                                   " is missing or does not fit"));
  };
  std::string text(std::min<int64_t>(BytesIn(state), 4096), '\0');
  ZEROD_RETURN_IF_ERROR(state.file->ReadAt(state.tensor.file_offset, text));
  FlatJson json = FlattenJson(text).value_or(FlatJson());
  const auto size = [](const JsonLeaf& leaf) {
    return leaf.is_whole() && leaf.number >= 1 && leaf.number <= 0x1p30 ? leaf.whole() : 0;
  };

  FourBitWeight weight;
  weight.codes_ = tensors.at(name);
  const std::string& dtype = json["dtype"].string;
  weight.original_ = {weight.codes_.tensor.name, dtype == "bfloat16"  ? "BF16"
                                                 : dtype == "float16" ? "F16"
                                                                      : "F32"};
  for (const JsonLeaf& side : json["shape"].items) weight.original_.shape.push_back(size(side));
  weight.block_ = size(json["blocksize"]);
  if (weight.block_ == 0 || weight.original_.shape.size() != 2 ||
      DivideUp(weight.original_.numel(), 2) != BytesIn(weight.codes_)) {
    return bad("quant_state");
  }
  const auto read_map = [&](std::string_view suffix, int64_t count, std::vector<float>& values) {
    const TensorInFile map = take(suffix);
    values.resize(count);
    return Holds(map, "F32", count) ? ReadFloats(*map.file, map.tensor, 0, values) : bad(suffix);
  };
  ZEROD_RETURN_IF_ERROR(read_map("quant_map", 16, weight.values_));
  const int64_t blocks = DivideUp(weight.original_.numel(), weight.block_);
  weight.factors_ = take("absmax");
  weight.outer_block_ = size(json["nested_blocksize"]);
  if (!Holds(weight.factors_, weight.outer_block_ > 0 ? "U8" : "F32", blocks)) return bad("absmax");
  if (weight.outer_block_ == 0) return weight;

  ZEROD_RETURN_IF_ERROR(read_map("nested_quant_map", 256, weight.factor_values_));
  weight.factor_offset_ = static_cast<float>(std::clamp(json["nested_offset"].number, -1e38, 1e38));
  weight.outer_factors_ = take("nested_absmax");
  if (!Holds(weight.outer_factors_, "F32", DivideUp(blocks, weight.outer_block_)))
    return bad("nested_absmax");
  return weight;
}

absl::Status FourBitWeight::Read(int64_t offset, std::span<float> out) const {
  if (offset < 0 || std::ssize(out) > original_.numel() - offset) {
    return absl::OutOfRangeError(
        absl::StrCat(original_.name, " has only ", original_.numel(), " elements"));
  }
  constexpr int64_t kAtOnce = 1 << 16;
  for (const int64_t end = offset + std::ssize(out); offset < end;) {
    const int64_t last = std::min(offset + kAtOnce, end) - 1;
    const int64_t first_byte = offset / 2;
    const int64_t first_block = offset / block_;
    std::vector<uint8_t> bytes(last / 2 - first_byte + 1);
    std::vector<float> factors(last / block_ - first_block + 1);
    ZEROD_RETURN_IF_ERROR(ReadCodes(codes_, first_byte, bytes));
    ZEROD_RETURN_IF_ERROR(ReadFactors(first_block, factors));
    for (int64_t block = 0; block < std::ssize(factors); ++block) {
      for (; offset <= std::min(last, (first_block + block + 1) * block_ - 1); ++offset) {
        const int byte = bytes[offset / 2 - first_byte];
        out.end()[offset - end] = values_[offset % 2 == 0 ? byte >> 4 : byte & 15] * factors[block];
      }
    }
  }
  return absl::OkStatus();
}

absl::Status FourBitWeight::ReadFactors(int64_t first, std::span<float> out) const {
  if (outer_block_ == 0) return ReadFloats(*factors_.file, factors_.tensor, first, out);
  std::vector<uint8_t> codes(out.size());
  std::vector<float> outer((first + std::ssize(out) - 1) / outer_block_ - first / outer_block_ + 1);
  ZEROD_RETURN_IF_ERROR(ReadCodes(factors_, first, codes));
  ZEROD_RETURN_IF_ERROR(
      ReadFloats(*outer_factors_.file, outer_factors_.tensor, first / outer_block_, outer));
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    out[i] = factor_values_[codes[i]] * outer[(first + i) / outer_block_ - first / outer_block_] +
             factor_offset_;
  }
  return absl::OkStatus();
}

}  // namespace zerod
