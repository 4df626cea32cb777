#include "worker/data/tokenizer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 30;  // Bpe numbers a word's bytes in 32 bits.
constexpr size_t kCutContextBytes = 512;
constexpr size_t kCutSearchBytes = size_t{64} << 10;
constexpr int kMaxCutAttempts = 64;

// Appends the added tokens in `text`, and leaves what is between them to `encode`.
absl::Status SplitAtTokens(const AddedTokens& tokens, std::string_view text, Encoding& out,
                           absl::FunctionRef<absl::Status(std::string_view)> encode) {
  for (size_t from = 0; from < text.size();) {
    const std::optional<AddedTokens::Match> match = tokens.Find(text, from);
    if (!match.has_value()) return encode(text.substr(from));
    if (match->begin > from) ZEROD_RETURN_IF_ERROR(encode(text.substr(from, match->begin - from)));
    out.ids.push_back(match->id);
    from = match->end;
  }
  return absl::OkStatus();
}

bool EndsWord(std::string_view text, size_t position) {
  if (IsContinuationByte(text[position])) return false;
  if (absl::ascii_isspace(text[position])) return !absl::ascii_isspace(text[position - 1]);
  return EndsWithWordCharacter(text.substr(0, position)) &&
         !StartsWithWordCharacter(text.substr(position));
}

}  // namespace

absl::Status Tokenizer::Encode(std::string_view text, Encoding& out) {
  if (text.size() > kMaxTextBytes) {
    return absl::InvalidArgumentError("the text runs for more than 1 GiB without a break");
  }
  if (ValidUtf8Length(text) != text.size()) {
    return absl::InvalidArgumentError("the text is not UTF-8");
  }
  return SplitAtTokens(raw_tokens_, text, out, [&](std::string_view raw) {
    return SplitAtTokens(normalized_tokens_, Normalized(raw), out,
                         [&](std::string_view piece) { return EncodePiece(piece, 0, out); });
  });
}

std::string Tokenizer::Normalized(std::string_view text) const {
  std::string result(text);
  for (const NormalForm form : normal_forms_) result = Normalize(result, form);
  return result;
}

absl::Status Tokenizer::EncodePiece(std::string_view piece, size_t step, Encoding& out) {
  if (step == steps_.size()) {
    bpe_.Encode(piece, out);
    return absl::OkStatus();
  }
  Step& current = steps_[step];
  if (current.add_prefix_space && !piece.starts_with(' ')) {
    return EncodePiece(absl::StrCat(" ", piece), step, out);
  }
  return current.pattern.Split(piece, [&](std::string_view part, bool is_match) {
    if (is_match || !current.matches_only) return EncodePiece(part, step + 1, out);
    out.lost_bytes += std::ssize(part);
    return absl::OkStatus();
  });
}

// Most tokenizers split where a word ends, but not all and not always: Llama 3 joins a newline to
// punctuation, and an added token may hold anything. So each place is tried on the text around it.
absl::Status Tokenizer::EncodeSettled(std::string& text, Encoding& out) {
  if (text.size() <= 2 * kCutContextBytes) return absl::OkStatus();
  const size_t last = text.size() - kCutContextBytes;
  const size_t first = std::max(kCutContextBytes, last - std::min(last, kCutSearchBytes));
  int attempts = 0;
  for (size_t cut = last; cut > first && attempts < kMaxCutAttempts; --cut) {
    if (!EndsWord(text, cut)) continue;
    ++attempts;
    ZEROD_ASSIGN_OR_RETURN(const bool can_cut, CanCut(text, cut));
    if (!can_cut) continue;
    ZEROD_RETURN_IF_ERROR(Encode(std::string_view(text).substr(0, cut), out));
    text.erase(0, cut);
    break;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Tokenizer::CanCut(std::string_view text, size_t position) {
  size_t begin = position - kCutContextBytes;
  size_t end = position + kCutContextBytes;
  while (IsContinuationByte(text[begin])) ++begin;
  while (end < text.size() && IsContinuationByte(text[end])) --end;
  Encoding whole;
  Encoding halves;
  ZEROD_RETURN_IF_ERROR(Encode(text.substr(begin, end - begin), whole));
  ZEROD_RETURN_IF_ERROR(Encode(text.substr(begin, position - begin), halves));
  ZEROD_RETURN_IF_ERROR(Encode(text.substr(position, end - position), halves));
  return whole.ids == halves.ids;
}

}  // namespace zerod
