// A tokenizer that transformers runs. python/zerod/hf/text.py is the other end.

#ifndef ZEROD_DATA_TOKENIZER_FOREIGN_TOKENIZER_H_
#define ZEROD_DATA_TOKENIZER_FOREIGN_TOKENIZER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/tokenizer/pipeline.h"
#include "models/hf/transformers.h"

namespace zerod {

struct ForeignTokenizer {
  // Sets `named_tokens`, and returns a pipeline that has no steps, but the special tokens' ids.
  absl::StatusOr<Pipeline> Load();

  // As Tokenizer's. `marks` may be null.
  absl::Status Encode(std::string_view text, Place place, std::span<const Span> spans,
                      Encoding& out, std::vector<bool>* marks) const;
  std::string Decode(std::span<const int32_t> ids) const;

  std::shared_ptr<Transformers> transformers;
  std::filesystem::path dir;
  std::map<std::string, std::string> named_tokens;
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_FOREIGN_TOKENIZER_H_
