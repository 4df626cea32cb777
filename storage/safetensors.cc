#include "storage/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/json_limits.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxHeaderValues = 2'000'000;  // A tensor has about eight.
constexpr size_t kMaxDimensions = 16;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 50;
constexpr size_t kPieceElements = size_t{1} << 16;

int64_t TensorBytes(const StoredTensor& tensor) {
  return tensor.numel() * ElementBytes(tensor.dtype);
}

bool IsSizeList(const Json& list) {
  return list.is_array() && std::ranges::all_of(list, [](const Json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() <= kMaxTensorBytes;
         });
}

absl::StatusOr<StoredTensor> ParseTensor(const std::string& name, Json& entry, int64_t data_start) {
  const auto invalid = [&](std::string_view problem) {
    return absl::InvalidArgumentError(absl::StrCat("tensor ", name, " ", problem));
  };
  if (!entry.is_object() || !entry["dtype"].is_string() || !IsSizeList(entry["shape"]) ||
      !IsSizeList(entry["data_offsets"]) || entry["data_offsets"].size() != 2) {
    return invalid("lacks a valid dtype, shape or data_offsets");
  }
  const auto range = entry["data_offsets"].get<std::vector<int64_t>>();
  StoredTensor tensor{name, entry["dtype"].get<std::string>(),
                      entry["shape"].get<std::vector<int64_t>>(), data_start + range[0]};
  int64_t bound = ElementBytes(tensor.dtype);
  if (bound == 0) return invalid(absl::StrCat("has the unknown type ", tensor.dtype));
  if (tensor.shape.size() > kMaxDimensions) return invalid("has more than 16 dimensions");
  for (const int64_t size : tensor.shape) {
    if (size > kMaxTensorBytes / bound) return invalid("is too large");
    bound *= std::max<int64_t>(size, 1);
  }
  if (TensorBytes(tensor) != range[1] - range[0]) {
    return invalid(absl::StrCat("has ", range[1] - range[0], " bytes, but its shape needs ",
                                TensorBytes(tensor)));
  }
  return tensor;
}

float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t ToBf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

float FromFp16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7fffU;
  if (rest >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | (rest << 13));
  if (rest >= 0x400) return std::bit_cast<float>(sign | ((rest << 13) + ((127 - 15) << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

uint16_t ToFp16(float value) {
  if (std::isnan(value)) return 0x7e00;
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

template <typename Stored, typename Decode>
void DecodeAs(const char* bytes, std::span<float> out, Decode decode) {
  for (float& value : out) {
    Stored stored;
    std::memcpy(&stored, bytes, sizeof(stored));
    value = decode(stored);
    bytes += sizeof(stored);
  }
}

template <uint16_t (*kEncode)(float), uint16_t kInfinity>
absl::Status AppendHalves(File& file, const StoredTensor& tensor, std::span<const float> values) {
  std::vector<uint16_t> halves(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    halves[i] = kEncode(values[i]);
    if ((halves[i] & 0x7fff) == kInfinity && std::isfinite(values[i])) {
      return absl::OutOfRangeError(absl::StrCat(tensor.name, " holds ", values[i],
                                                ", which is too large for ", tensor.dtype));
    }
  }
  return file.Append(AsBytes(std::span(halves)));
}

absl::Status NotFloats(const StoredTensor& tensor) {
  return absl::InvalidArgumentError(
      absl::StrCat(tensor.name, " has type ", tensor.dtype, ", not F32, F16, BF16 or F64"));
}

}  // namespace

absl::StatusOr<std::vector<StoredTensor>> ReadSafetensorsHeader(const File& file) {
  const auto invalid = [&](std::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.path().string(), " is not a valid safetensors file: ", problem));
  };
  const auto truncated = [&](int64_t needed) {
    return absl::InvalidArgumentError(absl::StrCat(file.path().string(), " is truncated: it has ",
                                                   file.size(), " bytes and needs at least ",
                                                   needed, ". Download or copy it again"));
  };

  ZEROD_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(64));
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file.path(), start));
  uint64_t header_bytes = 0;
  if (start.size() < sizeof(header_bytes)) return truncated(sizeof(header_bytes));
  start.copy(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes) {
    return invalid(start.starts_with("PK\3\4") ? "it is a zip archive, such as torch.save writes"
                                               : "its header would be larger than 100 MB");
  }
  const int64_t data_start = sizeof(header_bytes) + header_bytes;
  if (data_start > file.size()) return truncated(data_start);

  std::string text(header_bytes, '\0');
  ZEROD_RETURN_IF_ERROR(file.ReadAt(sizeof(header_bytes), text));
  if (const absl::Status limits = CheckJsonLimits(text, kMaxHeaderValues); !limits.ok()) {
    return invalid(absl::StrCat("its header ", limits.message()));
  }
  Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return invalid("its header is not a JSON object");
  header.erase("__metadata__");

  std::vector<StoredTensor> tensors;
  for (auto& [name, entry] : header.get_ref<Json::object_t&>()) {
    absl::StatusOr<StoredTensor> tensor = ParseTensor(name, entry, data_start);
    if (!tensor.ok()) return invalid(tensor.status().message());
    tensors.push_back(*std::move(tensor));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.file_offset, TensorBytes(tensor));
  });
  int64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.file_offset != end) {
      return invalid(absl::StrCat("tensor ", tensor.name, " overlaps another or follows a gap"));
    }
    end += TensorBytes(tensor);
  }
  if (end > file.size()) return truncated(end);
  if (end < file.size()) return invalid("there are bytes after its last tensor");
  return tensors;
}

std::string EncodeSafetensorsHeader(std::span<const StoredTensor> tensors) {
  Json header;
  header["__metadata__"]["format"] = "pt";  // transformers 4 refuses a file without it.
  int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    Json& entry = header[tensor.name];
    entry["dtype"] = tensor.dtype;
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = std::vector{offset, offset + TensorBytes(tensor)};
    offset += TensorBytes(tensor);
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');  // Readers map the tensors, so align them.
  const uint64_t size = text.size();
  return absl::StrCat(AsBytes(std::span(&size, 1)), text);
}

int64_t ElementBytes(std::string_view dtype) {
  static constexpr std::pair<std::string_view, int> kSizes[] = {
      {"F64", 8}, {"F32", 4}, {"F16", 2},  {"BF16", 2},    {"I64", 8},
      {"U64", 8}, {"I32", 4}, {"U32", 4},  {"I16", 2},     {"U16", 2},
      {"I8", 1},  {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
  for (const auto& [name, bytes] : kSizes) {
    if (name == dtype) return bytes;
  }
  return 0;
}

bool IsFloatDtype(std::string_view dtype) {
  return dtype == "F32" || dtype == "BF16" || dtype == "F16" || dtype == "F64";
}

void DecodeFloats(std::string_view dtype, const char* bytes, std::span<float> out) {
  if (dtype == "BF16") {
    DecodeAs<uint16_t>(bytes, out, [](uint16_t bits) { return FromBf16(bits); });
  } else if (dtype == "F16") {
    DecodeAs<uint16_t>(bytes, out, [](uint16_t bits) { return FromFp16(bits); });
  } else if (dtype == "F64") {
    DecodeAs<double>(bytes, out, [](double value) { return static_cast<float>(value); });
  } else {
    DecodeAs<float>(bytes, out, std::identity());
  }
}

absl::Status ReadFloats(const File& file, const StoredTensor& tensor, int64_t offset,
                        std::span<float> out) {
  if (offset < 0 || offset > tensor.numel() - std::ssize(out)) {
    return absl::OutOfRangeError(absl::StrCat("cannot read ", out.size(), " elements at ", offset,
                                              " of ", tensor.name, ", which has ", tensor.numel()));
  }
  if (!IsFloatDtype(tensor.dtype)) return NotFloats(tensor);
  const int64_t width = ElementBytes(tensor.dtype);
  int64_t position = tensor.file_offset + offset * width;
  if (tensor.dtype == "F32") return file.ReadAt(position, AsWritableBytes(out));
  for (std::string bytes; !out.empty(); position += std::ssize(bytes)) {
    const std::span<float> piece = out.first(std::min(out.size(), kPieceElements));
    bytes.resize(piece.size() * width);
    ZEROD_RETURN_IF_ERROR(file.ReadAt(position, bytes));
    DecodeFloats(tensor.dtype, bytes.data(), piece);
    out = out.subspan(piece.size());
  }
  return absl::OkStatus();
}

absl::Status AppendFloats(File& file, const StoredTensor& tensor, std::span<const float> values) {
  if (tensor.dtype == "F32") return file.Append(AsBytes(values));
  if (tensor.dtype == "BF16") return AppendHalves<ToBf16, 0x7f80>(file, tensor, values);
  if (tensor.dtype == "F16") return AppendHalves<ToFp16, 0x7c00>(file, tensor, values);
  if (tensor.dtype == "F64") {
    const std::vector<double> doubles(values.begin(), values.end());
    return file.Append(AsBytes(std::span(doubles)));
  }
  return NotFloats(tensor);
}

}  // namespace zerod
