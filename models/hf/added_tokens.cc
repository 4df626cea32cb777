#include "models/hf/added_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "models/spec/config_reader.h"

namespace zerod {
namespace {

// Not the ordered kind, whose look-ups would take the square of a vocabulary's size.
using Json = nlohmann::json;

constexpr char kTokenizer[] = "tokenizer.json";
constexpr char kSettings[] = "tokenizer_config.json";

// The caller makes the embedding long enough for it.
int32_t CheckedTokenId(const Json& id) {
  if (id.is_number() && id.get<double>() >= 0 && id.get<double>() < kMaxWidth) return id;
  throw std::out_of_range(absl::StrCat("an id must be from 0 to ", kMaxWidth - 1, ", not ",
                                       id.is_number() ? id.dump() : id.type_name()));
}

// The id of each token that the tokenizer has.
std::map<std::string, int32_t> ListTokens(const Json& tokenizer, const Json& settings) {
  std::map<std::string, int32_t> ids;
  const Json& vocab = tokenizer.at("model").at("vocab");
  if (vocab.is_object()) {
    for (const auto& [token, id] : vocab.items()) ids[token] = CheckedTokenId(id);
  }
  for (size_t id = 0; vocab.is_array() && id < vocab.size(); ++id) {  // Unigram's, with scores.
    ids[vocab[id].at(0)] = CheckedTokenId(id);
  }
  for (const Json& token : tokenizer.value("added_tokens", Json::array())) {
    ids[token.at("content")] = CheckedTokenId(token.at("id"));
  }
  const Json listed = settings.value("added_tokens_decoder", Json::object());
  for (const auto& [key, token] : listed.items()) {
    if (int32_t id = 0; absl::SimpleAtoi(key, &id)) ids[token.at("content")] = CheckedTokenId(id);
  }
  return ids;
}

}  // namespace

absl::StatusOr<std::set<int32_t>> AddTokens(std::span<const std::string> tokens,
                                            std::map<std::string, std::string>& files) try {
  if (!files.contains(kTokenizer)) {
    return absl::InvalidArgumentError(
        "--add-tokens needs the model's tokenizer.json. Write it with transformers: "
        "AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)");
  }
  files.try_emplace(kSettings, "{}");
  for (const char* name : {kTokenizer, kSettings}) {
    if (const absl::Status limits = CheckJsonLimits(files[name], kMaxTokenizerValues);
        !limits.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(name, " ", limits.message()));
    }
  }
  Json tokenizer = Json::parse(files[kTokenizer]);
  Json settings = Json::parse(files[kSettings]);
  std::map<std::string, int32_t> known = ListTokens(tokenizer, settings);
  int64_t next = 0;
  for (const auto& [token, id] : known) next = std::max<int64_t>(next, int64_t{id} + 1);

  std::set<int32_t> ids;
  Json& added = tokenizer["added_tokens"];
  for (const std::string& token : tokens) {
    const auto [found, is_new] = known.try_emplace(token, next);
    if (is_new) CheckedTokenId(next++);
    ids.insert(found->second);
    const auto is_it = [&token](const Json& other) { return other.at("content") == token; };
    if (std::any_of(added.begin(), added.end(), is_it)) continue;
    Json entry = {{"content", token}, {"lstrip", false},      {"normalized", false},
                  {"rstrip", false},  {"single_word", false}, {"special", true}};
    if (settings.contains("added_tokens_decoder")) {
      settings["added_tokens_decoder"][absl::StrCat(found->second)] = entry;
    }
    entry["id"] = found->second;
    added.push_back(std::move(entry));
  }
  files[kTokenizer] = tokenizer.dump() + "\n";
  files[kSettings] = settings.dump(2) + "\n";
  return ids;
} catch (const std::exception& error) {
  return absl::InvalidArgumentError(
      absl::StrCat("--add-tokens cannot change the tokenizer: ", error.what()));
}

WeightReader WithMeanRows(const ModelSpec& stored, WeightReader read) {
  std::map<std::string, std::vector<double>> sums;  // Each is made when it is first needed.
  for (const std::string& table : TokenTables(stored)) sums[table + ".weight"];
  return [rows = stored.vocab, width = stored.hidden, sums, read = std::move(read)](
             const std::string& name, int64_t offset,
             std::span<float> out) mutable -> absl::Status {
    const auto table = sums.find(name);
    if (table == sums.end()) return read(name, offset, out);
    const int64_t kept = std::clamp<int64_t>(rows * width - offset, 0, std::ssize(out));
    if (kept > 0) ZEROD_RETURN_IF_ERROR(read(name, offset, out.first(kept)));
    if (kept < std::ssize(out) && table->second.empty()) {
      std::vector<double> sum(width);
      std::vector<float> row(width);
      for (int64_t i = 0; i < rows; ++i) {
        ZEROD_RETURN_IF_ERROR(read(name, i * width, row));
        for (int64_t j = 0; j < width; ++j) sum[j] += row[j];
      }
      table->second = std::move(sum);
    }
    for (int64_t i = kept; i < std::ssize(out); ++i) {
      out[i] = static_cast<float>(table->second[(offset + i) % width] / static_cast<double>(rows));
    }
    return absl::OkStatus();
  };
}

}  // namespace zerod
