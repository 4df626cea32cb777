#include "worker/data/bpe.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "worker/data/unicode.h"

namespace zerod {
namespace {

constexpr size_t kMaxCachedWords = 100'000;
constexpr size_t kMaxCachedWordBytes = 64;

// GPT-2's alphabet: a visible Latin-1 character stands for itself, and the other bytes take the
// code points from 256 up.
std::string Spell(std::string_view bytes) {
  static constexpr std::array<char32_t, 256> kAlphabet = [] {
    std::array<char32_t, 256> alphabet{};
    char32_t stand_in = 256;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      alphabet[byte] = visible ? byte : stand_in++;
    }
    return alphabet;
  }();
  std::string spelling;
  for (const char byte : bytes) AppendUtf8(kAlphabet[static_cast<uint8_t>(byte)], spelling);
  return spelling;
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Create(Definition definition) {
  const auto id_of = [&](std::string_view token) {
    const auto found = definition.vocab.find(token);
    return found == definition.vocab.end() ? kNone : found->second;
  };
  Bpe bpe;
  for (int byte = 0; byte < 256; ++byte) {
    bpe.byte_ids_[byte] = id_of(Spell(std::string(1, static_cast<char>(byte))));
  }
  int32_t rank = 0;
  for (const auto& [left, right] : definition.merges) {
    const std::pair pair(id_of(left), id_of(right));
    const int32_t merged = id_of(left + right);
    if (pair.first == kNone || pair.second == kNone || merged == kNone) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the merge '", left, " ", right, "' needs a token that is not in the vocabulary"));
    }
    bpe.merges_[pair] = {rank++, merged};
  }
  if (definition.unknown_token.has_value()) bpe.unknown_id_ = id_of(*definition.unknown_token);
  bpe.fuse_unknown_ = definition.fuse_unknown;
  if (definition.ignore_merges) bpe.whole_words_ = std::move(definition.vocab);
  return bpe;
}

void Bpe::Encode(std::string_view word, Encoding& out) {
  if (word.size() > kMaxCachedWordBytes) {
    EncodeUncached(word, out);
    return;
  }
  if (cache_.size() >= kMaxCachedWords) cache_.clear();
  const auto [entry, is_new] = cache_.try_emplace(word);
  Encoding& cached = entry->second;
  if (is_new) EncodeUncached(word, cached);
  out.ids.insert(out.ids.end(), cached.ids.begin(), cached.ids.end());
  out.lost_bytes += cached.lost_bytes;
}

void Bpe::EncodeUncached(std::string_view word, Encoding& out) {
  if (!whole_words_.empty()) {
    if (const auto found = whole_words_.find(Spell(word)); found != whole_words_.end()) {
      out.ids.push_back(found->second);
      return;
    }
  }
  symbols_.clear();
  bool after_unknown = false;
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    const bool unknown = id == kNone;
    const bool skip = unknown && (unknown_id_ == kNone || (fuse_unknown_ && after_unknown));
    after_unknown = unknown;
    out.lost_bytes += unknown ? 1 : 0;
    const auto position = static_cast<int32_t>(symbols_.size());
    if (!skip) symbols_.push_back({unknown ? unknown_id_ : id, position - 1, position + 1});
  }
  if (symbols_.empty()) return;
  symbols_.back().next = kNone;
  MergeSymbols();
  for (int32_t i = 0; i != kNone; i = symbols_[i].next) out.ids.push_back(symbols_[i].id);
}

const Bpe::Merge* Bpe::FindMerge(int32_t position) const {
  if (position == kNone || symbols_[position].next == kNone) return nullptr;
  const Symbol& left = symbols_[position];
  const auto found = merges_.find(std::pair(left.id, symbols_[left.next].id));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::MergeSymbols() {
  const auto offer = [&](int32_t position) {
    if (const Merge* merge = FindMerge(position)) {
      heap_.emplace_back(merge->rank, position);
      std::ranges::push_heap(heap_, std::greater<>());
    }
  };
  for (int32_t position = 0; position < std::ssize(symbols_); ++position) offer(position);
  while (!heap_.empty()) {
    std::ranges::pop_heap(heap_, std::greater<>());
    const auto [rank, position] = heap_.back();
    heap_.pop_back();
    const Merge* merge = FindMerge(position);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has merged since.
    Symbol& left = symbols_[position];
    Symbol& right = symbols_[left.next];
    left.id = merge->id;
    left.next = right.next;
    right.id = kNone;
    if (left.next != kNone) symbols_[left.next].previous = position;
    offer(left.previous);
    offer(position);
  }
}

}  // namespace zerod
