#include "data/tokenizer/pipeline.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

// NFKC makes a character up to 11 times as long. Replacements, one after another, could make a text
// any length.
constexpr size_t kMaxGrowth = 16;
constexpr size_t kFreeGrowthBytes = 1024;
constexpr size_t kMaxNormalizedBytes = size_t{256} << 20;

// Appends the added tokens in `text`, and leaves what is between them to `encode`.
absl::Status SplitAtTokens(const AddedTokens& tokens, std::string_view text, Place place,
                           Encoding& out,
                           absl::FunctionRef<absl::Status(std::string_view, Place)> encode) {
  for (size_t from = 0; from < text.size(); place = Place::kLater) {
    const std::optional<AddedTokens::Match> match = tokens.Find(text, from);
    if (!match.has_value()) return encode(text.substr(from), place);
    if (const size_t end = match->with_space.begin; end > from) {
      ZEROD_RETURN_IF_ERROR(encode(text.substr(from, end - from), place));
    }
    out.ids.push_back(match->id);
    from = match->with_space.end;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> Pipeline::Normalized(std::string_view text, Place place) const {
  const size_t limit = std::min(kMaxGrowth * text.size() + kFreeGrowthBytes, kMaxNormalizedBytes);
  const auto check_size = [&](const std::string& changed) {
    if (changed.size() <= limit) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("the tokenizer's normalizers turn ", text.size(),
                                                   " bytes into more than the limit of ", limit));
  };
  std::string result(text);
  for (const Normalizer& normalizer : normalizers) {
    if (normalizer.form.has_value()) {
      result = Normalize(result, *normalizer.form);
    } else if (normalizer.pattern.has_value()) {
      std::string replaced;
      ZEROD_RETURN_IF_ERROR(
          normalizer.pattern->Split(result, [&](std::string_view part, bool is_match) {
            replaced += is_match ? normalizer.replacement : part;
            return check_size(replaced);
          }));
      result = std::move(replaced);
    } else if (place != Place::kAfterCut && !result.empty()) {
      result.insert(0, normalizer.prefix);
    }
    ZEROD_RETURN_IF_ERROR(check_size(result));
  }
  return result;
}

absl::Status PipelineRun::Encode(std::string_view text, Place place) const {
  return SplitAtTokens(pipeline.raw_tokens, text, place, out,
                       [&](std::string_view plain, Place at) { return EncodePlain(plain, at); });
}

absl::Status PipelineRun::EncodePlain(std::string_view text, Place place) const {
  std::string normalized;
  if (!pipeline.normalizers.empty()) {
    ZEROD_ASSIGN_OR_RETURN(normalized, pipeline.Normalized(text, place));
    text = normalized;
  }
  return SplitAtTokens(pipeline.normalized_tokens, text, place, out,
                       [&](std::string_view piece, Place at) { return EncodePiece(piece, at, 0); });
}

absl::Status PipelineRun::EncodePiece(std::string_view piece, Place place, size_t step) const {
  using Prefix = Pipeline::PreTokenizer::Prefix;
  if (step == pipeline.pre_tokenizers.size()) {
    pipeline.bpe.Encode(piece, show_seams, workspace, out);
    return absl::OkStatus();
  }
  const Pipeline::PreTokenizer& current = pipeline.pre_tokenizers[step];
  std::string changed;
  if (current.space != " ") {
    changed = absl::StrReplaceAll(piece, {{" ", current.space}});
    piece = changed;
  }
  const bool wants_prefix = current.prefix == Prefix::kAlways
                                ? place != Place::kAfterCut
                                : current.prefix == Prefix::kAtStart && place == Place::kStart;
  if (wants_prefix && !piece.starts_with(current.space)) {
    changed = absl::StrCat(current.space, piece);
    piece = changed;
  }
  if (!current.pattern.has_value()) return EncodePiece(piece, place, step + 1);
  return current.pattern->Split(piece, [&](std::string_view part, bool is_match) {
    if (!is_match && current.matches_only) {
      out.lost_bytes += std::ssize(part);
      return absl::OkStatus();
    }
    // A cut lies between two parts, so to the next step the part after it is like any other.
    const bool at_start = place == Place::kStart && part.data() == piece.data();
    return EncodePiece(part, at_start ? Place::kStart : Place::kLater, step + 1);
  });
}

}  // namespace zerod
