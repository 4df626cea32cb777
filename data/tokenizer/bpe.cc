#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <functional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "data/tokenizer/unicode.h"

namespace zerod {
namespace {

constexpr size_t kMaxCachedWords = 100'000;
constexpr size_t kMaxCachedWordBytes = 64;

// GPT-2's alphabet: a visible Latin-1 character stands for itself, and the other bytes take the
// code points from 256 up.
constexpr std::array<char32_t, 256> kAlphabet = [] {
  std::array<char32_t, 256> alphabet{};
  char32_t stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    alphabet[byte] = visible ? byte : stand_in++;
  }
  return alphabet;
}();

// Nothing if the token has a character that is not in the alphabet.
std::optional<std::string> Unspell(std::string_view token) {
  static constexpr std::array<int, 512> kBytes = [] {
    std::array<int, 512> bytes{};
    bytes.fill(-1);
    for (int byte = 0; byte < 256; ++byte) bytes[kAlphabet[byte]] = byte;
    return bytes;
  }();
  std::string bytes;
  for (size_t position = 0; position < token.size();) {
    const char32_t character = NextCharacter(token, position);
    if (character >= kBytes.size() || kBytes[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytes[character]);
  }
  return bytes;
}

uint64_t Pair(uint32_t left, uint32_t right) { return (uint64_t{left} << 32) | right; }

char32_t CharacterAt(std::string_view text, size_t position) {
  return NextCharacter(text, position);
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Create(const Definition& definition) {
  const auto id_of = [&](std::string_view token) {
    const auto found = definition.vocab.find(token);
    return found == definition.vocab.end() || token.empty() ? kNone : found->second;
  };
  Bpe bpe;
  bpe.byte_level_ = definition.byte_level;
  bpe.byte_fallback_ = definition.byte_fallback && !definition.byte_level;
  bpe.fuse_unknown_ = definition.fuse_unknown;
  bpe.unknown_id_ = id_of(definition.unknown_token.value_or(""));
  for (const auto& [token, id] : definition.vocab) {
    if (token.empty()) continue;
    if (PreviousCharacter(token, token.size()) == 0) bpe.unit_ids_[CharacterAt(token, 0)] = id;
    if (!definition.ignore_merges) continue;
    const std::optional<std::string> word = bpe.byte_level_ ? Unspell(token) : token;
    if (word.has_value()) bpe.whole_words_[*word] = id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    bpe.fallback_ids_[byte] = bpe.byte_fallback_ ? id_of(absl::StrFormat("<0x%02X>", byte)) : kNone;
  }
  const absl::flat_hash_set<int32_t> fallbacks(bpe.fallback_ids_.begin(), bpe.fallback_ids_.end());
  bpe.unknown_stands_alone_ = !fallbacks.contains(kNone);

  int32_t rank = 0;
  bpe.merges_.reserve(definition.merges.size());
  for (const auto& [left, right] : definition.merges) {
    const int32_t left_id = id_of(left);
    const int32_t right_id = id_of(right);
    const int32_t merged = id_of(left + right);
    if (left_id == kNone || right_id == kNone || merged == kNone) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the merge '", left, " ", right, "' needs a token that is not in the vocabulary"));
    }
    bpe.merges_[Pair(left_id, right_id)] = {rank++, merged};
    bpe.joined_units_.insert(
        Pair(CharacterAt(left, PreviousCharacter(left, left.size())), CharacterAt(right, 0)));
    if (fallbacks.contains(left_id) || fallbacks.contains(right_id)) {
      bpe.unknown_stands_alone_ = false;
    }
  }
  return bpe;
}

std::string Bpe::BytesOf(std::string_view token) const {
  if (byte_level_) return Unspell(token).value_or(std::string(token));
  if (std::string byte; byte_fallback_ && token.size() == 6 && token.starts_with("<0x") &&
                        token.ends_with('>') && absl::HexStringToBytes(token.substr(3, 2), &byte)) {
    return byte;
  }
  return absl::StrReplaceAll(token, {{"▁", " "}});
}

char32_t Bpe::NextUnit(std::string_view word, size_t& position) const {
  return byte_level_ ? kAlphabet[static_cast<uint8_t>(word[position++])]
                     : NextCharacter(word, position);
}

bool Bpe::IsSeam(char32_t left, char32_t right) const {
  return !joined_units_.contains(Pair(left, right)) &&
         (unknown_stands_alone_ || (unit_ids_.contains(left) && unit_ids_.contains(right)));
}

void Bpe::Encode(std::string_view word, bool show_seams, Workspace& workspace,
                 Encoding& out) const {
  if (word.empty()) return;
  size_t begin = 0;
  if (const auto found = whole_words_.find(word); found != whole_words_.end()) {
    out.ids.push_back(found->second);
    begin = word.size();
  } else if (word.size() > kMaxCachedWordBytes || show_seams) {
    size_t position = 0;
    for (char32_t left = NextUnit(word, position); position < word.size();) {
      const size_t between = position;
      const char32_t right = NextUnit(word, position);
      if (IsSeam(left, right)) {
        EncodePart(word.substr(begin, between - begin), workspace, out);
        if (show_seams) out.ids.push_back(kNone);
        begin = between;
      }
      left = right;
    }
  }
  if (begin < word.size()) EncodePart(word.substr(begin), workspace, out);
  if (show_seams) out.ids.push_back(kNone);
}

void Bpe::EncodePart(std::string_view part, Workspace& workspace, Encoding& out) const {
  if (part.size() > kMaxCachedWordBytes) {
    EncodeUncached(part, workspace, out);
    return;
  }
  std::vector<int32_t>& cached_ids = workspace.cached_ids_;
  if (const auto found = workspace.cache_.find(part); found != workspace.cache_.end()) {
    const Workspace::Cached& cached = found->second;
    for (uint32_t i = 0; i < cached.count; ++i) out.ids.push_back(cached_ids[cached.offset + i]);
    out.lost_bytes += cached.lost_bytes;
    return;
  }
  if (workspace.cache_.size() >= kMaxCachedWords) {
    // Unlike clear(), this keeps the table. Growing it again and again would fragment the heap.
    workspace.cache_.erase(workspace.cache_.begin(), workspace.cache_.end());
    cached_ids.clear();
  }
  const auto first = std::ssize(out.ids);
  const int64_t lost_before = out.lost_bytes;
  EncodeUncached(part, workspace, out);
  workspace.cache_[part] = {static_cast<uint32_t>(cached_ids.size()),
                            static_cast<uint16_t>(std::ssize(out.ids) - first),
                            static_cast<uint16_t>(out.lost_bytes - lost_before)};
  cached_ids.insert(cached_ids.end(), out.ids.begin() + first, out.ids.end());
}

void Bpe::EncodeUncached(std::string_view part, Workspace& workspace, Encoding& out) const {
  std::vector<Workspace::Symbol>& symbols = workspace.symbols_;
  symbols.clear();
  const auto add = [&](int32_t id) {
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, index - 1, index + 1});
  };
  const auto fallback = [&](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)]; };
  // As in Hugging Face, the unknown token waits for the next known unit, even past a fallback.
  bool unknown_waits = false;
  for (size_t position = 0; position < part.size();) {
    const size_t begin = position;
    const auto found = unit_ids_.find(NextUnit(part, position));
    const std::string_view bytes = part.substr(begin, position - begin);
    if (found != unit_ids_.end()) {
      if (std::exchange(unknown_waits, false)) add(unknown_id_);
      add(found->second);
    } else if (std::ranges::none_of(bytes, [&](char byte) { return fallback(byte) == kNone; })) {
      for (const char byte : bytes) add(fallback(byte));
    } else {
      out.lost_bytes += std::ssize(bytes);
      if (unknown_waits && !fuse_unknown_) add(unknown_id_);
      unknown_waits = unknown_id_ != kNone;
    }
  }
  if (unknown_waits) add(unknown_id_);
  if (symbols.empty()) return;
  symbols.back().next = kNone;
  MergeSymbols(workspace);
  for (int32_t i = 0; i != kNone; i = symbols[i].next) out.ids.push_back(symbols[i].id);
}

void Bpe::MergeSymbols(Workspace& workspace) const {
  std::vector<Workspace::Symbol>& symbols = workspace.symbols_;
  std::vector<std::pair<int32_t, int32_t>>& heap = workspace.heap_;
  const auto find_merge = [&](int32_t position) -> const Merge* {
    if (position == kNone || symbols[position].next == kNone) return nullptr;
    const auto found = merges_.find(Pair(symbols[position].id, symbols[symbols[position].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](int32_t position) {
    if (const Merge* merge = find_merge(position)) {
      heap.emplace_back(merge->rank, position);
      std::ranges::push_heap(heap, std::greater<>());
    }
  };
  for (int32_t position = 0; position < std::ssize(symbols); ++position) offer(position);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater<>());
    const auto [rank, position] = heap.back();
    heap.pop_back();
    const Merge* merge = find_merge(position);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has merged since.
    Workspace::Symbol& left = symbols[position];
    Workspace::Symbol& right = symbols[left.next];
    left.id = merge->id;
    left.next = right.next;
    right.id = kNone;
    if (left.next != kNone) symbols[left.next].previous = position;
    offer(left.previous);
    offer(position);
  }
}

}  // namespace zerod
