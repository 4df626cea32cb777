// Byte-level and SentencePiece-style BPE, with the ids that Hugging Face gives for the same files.

#ifndef ZEROD_DATA_TOKENIZER_TOKENIZER_H_
#define ZEROD_DATA_TOKENIZER_TOKENIZER_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "data/tokenizer/encoding.h"

namespace zerod {

class Transformers;

// Thread-safe, and cheap to copy. What it cannot read or encode is InvalidArgument, by name.
class Tokenizer {
 public:
  // Reads a model's tokenizer.json, with what tokenizer_config.json adds to it.
  static absl::StatusOr<Tokenizer> LoadFolder(const std::filesystem::path& model_dir);
  // Reads a tokenizer.json alone.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& file);
  // The folder's AutoTokenizer, of any kind. It is much slower, and works on one thread at a time.
  static absl::StatusOr<Tokenizer> LoadThrough(std::shared_ptr<Transformers> transformers,
                                               const std::filesystem::path& model_dir);

  // Appends the tokens of `text`, without leading_ids() and trailing_ids().
  absl::Status Encode(std::string_view text, Encoding& out) const;
  // Appends them with those.
  absl::Status EncodeDocument(std::string_view text, Encoding& out) const;
  // As Encode(), and appends for each token whether any of it lies in one of `spans`, which are in
  // order and begin and end between characters.
  absl::Status EncodeAndMark(std::string_view text, std::span<const Span> spans, Encoding& out,
                             std::vector<bool>& marks) const;

  // A long text may be encoded in pieces, on any threads: the first by Encode(), and each one that
  // follows a cut by EncodeContinuation(). FindCut() gives a place near the end of `text` at which
  // a cut changes no token, whatever follows `text`; or 0 if more text is needed to find one.
  absl::StatusOr<size_t> FindCut(std::string_view text) const;
  absl::Status EncodeContinuation(std::string_view text, Encoding& out) const;

  // The bytes that the tokens stand for, special tokens included. It removes no space that encoding
  // added, so decoded parts join up; a part that splits a character is not valid UTF-8.
  std::string Decode(std::span<const int32_t> ids) const;

  // What the tokenizer puts around a document, such as <|begin_of_text|>.
  const std::vector<int32_t>& leading_ids() const;
  const std::vector<int32_t>& trailing_ids() const;
  // The `eos_token` of tokenizer_config.json.
  std::optional<int32_t> eos_id() const;
  // Whether `id` is an added token, as the special tokens are.
  bool IsAdded(int32_t id) const;
  // After LoadThrough(): the special tokens by name, such as "bos_token". Otherwise null.
  const std::map<std::string, std::string>* foreign_names() const;

 private:
  class State;

  explicit Tokenizer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_TOKENIZER_H_
