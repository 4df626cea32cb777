// The safetensors format: the length of a JSON header in 8 bytes, the header, and the tensors'
// bytes with no gaps, all little-endian.

#ifndef ZEROD_STORAGE_SAFETENSORS_H_
#define ZEROD_STORAGE_SAFETENSORS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "core/shape.h"
#include "storage/files.h"

namespace zerod {

struct StoredTensor {
  std::string name;
  std::string dtype;  // As the format spells it: "F32", "BF16", "I64".
  std::vector<int64_t> shape;
  int64_t file_offset = 0;

  int64_t numel() const { return ElementsOfShape(shape); }
};

// Returns the tensors in file order, after checking that they fill the file exactly. The header may
// have 100 MB and a tensor 16 dimensions. A bad file is InvalidArgument.
absl::StatusOr<std::vector<StoredTensor>> ReadSafetensorsHeader(const File& file);

// The start of a file whose tensors' bytes follow in this order. Ignores `file_offset`.
std::string EncodeSafetensorsHeader(std::span<const StoredTensor> tensors);

// 0 for a type that the format does not have.
int64_t ElementBytes(std::string_view dtype);

// F64, F32, F16 and BF16: the types that the functions below convert.
bool IsFloatDtype(std::string_view dtype);

// Converts out.size() elements of one of those types, which need not be aligned.
void DecodeFloats(std::string_view dtype, const char* bytes, std::span<float> out);

// Reads elements [offset, offset + out.size()) as fp32, through a buffer of at most 512 KiB.
absl::Status ReadFloats(const File& file, const StoredTensor& tensor, int64_t offset,
                        std::span<float> out);

// Appends `values` as the tensor's type, rounded to nearest even. A finite value that the type
// cannot hold is OutOfRange.
absl::Status AppendFloats(File& file, const StoredTensor& tensor, std::span<const float> values);

}  // namespace zerod

#endif  // ZEROD_STORAGE_SAFETENSORS_H_
