// Builds a Tokenizer from a tokenizer.json.

#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "worker/data/tokenizer.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

// ByteLevel's own way to split, which the file does not spell out.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr int kMaxNesting = 8;

absl::Status Unsupported(std::string_view part) {
  return absl::InvalidArgumentError(
      absl::StrCat(part,
                   " is not supported: zerod reads byte-level BPE tokenizers. Tokenize the "
                   "text yourself, and give --data JSON Lines with input_ids"));
}

bool Has(const Json& object, const char* key) {
  return object.contains(key) && !object.at(key).is_null();
}

template <typename T>
T Get(const Json& object, const char* key, const T& fallback) {
  return Has(object, key) ? object.at(key).get<T>() : fallback;
}

std::string TypeOf(const Json& part) { return part.at("type").get<std::string>(); }

absl::StatusOr<int32_t> ToId(const Json& id) {
  if (id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<int32_t>::max()) {
    return id.get<int32_t>();
  }
  return absl::InvalidArgumentError("a token's id is not a whole number from 0 to 2^31 - 1");
}

// Lists the parts of a stage, opening each Sequence, which keeps its own under `list_key`.
void Flatten(const Json& part, const char* list_key, int depth, std::vector<const Json*>& parts) {
  if (TypeOf(part) != "Sequence" || depth == kMaxNesting) {
    parts.push_back(&part);
    return;
  }
  for (const Json& inner : part.at(list_key)) Flatten(inner, list_key, depth + 1, parts);
}

std::vector<const Json*> Stage(const Json& root, const char* key, const char* list_key) {
  std::vector<const Json*> parts;
  if (Has(root, key)) Flatten(root.at(key), list_key, 0, parts);
  return parts;
}

}  // namespace

// A value of the wrong type, or a missing one, throws Json::exception.
class TokenizerJson {
 public:
  absl::StatusOr<Tokenizer> Parse(const Json& root) && {
    ZEROD_RETURN_IF_ERROR(ParseModel(root.at("model")));
    for (const Json* part : Stage(root, "normalizer", "normalizers")) {
      ZEROD_RETURN_IF_ERROR(ParseNormalizer(TypeOf(*part)));
    }
    for (const Json* part : Stage(root, "pre_tokenizer", "pretokenizers")) {
      ZEROD_RETURN_IF_ERROR(ParsePreTokenizer(*part));
    }
    if (!byte_level_) return Unsupported("BPE without the ByteLevel pre-tokenizer");
    for (const Json* part : Stage(root, "post_processor", "processors")) {
      ZEROD_RETURN_IF_ERROR(ParsePostProcessor(*part));
    }
    if (Has(root, "added_tokens")) {
      for (const Json& token : root.at("added_tokens")) ZEROD_RETURN_IF_ERROR(AddToken(token));
    }
    return std::move(tokenizer_);
  }

 private:
  absl::Status ParseModel(const Json& model) {
    // The oldest files do not name their type.
    const auto type = Get<std::string>(model, "type", Has(model, "merges") ? "BPE" : "unnamed");
    if (type != "BPE") return Unsupported(absl::StrCat("the ", type, " model"));
    if (Get(model, "byte_fallback", false)) return Unsupported("SentencePiece-style byte_fallback");
    if (Get(model, "dropout", 0.0) != 0) return Unsupported("BPE dropout");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!Get<std::string>(model, key, "").empty()) return Unsupported(key);
    }

    Bpe::Definition bpe{.ignore_merges = Get(model, "ignore_merges", false),
                        .fuse_unknown = Get(model, "fuse_unk", false)};
    if (Has(model, "unk_token")) bpe.unknown_token = model.at("unk_token").get<std::string>();
    for (const auto& [token, id] : model.at("vocab").get_ref<const Json::object_t&>()) {
      ZEROD_ASSIGN_OR_RETURN(bpe.vocab[token], ToId(id));
    }
    for (const Json& merge : model.at("merges")) {
      std::vector<std::string> pair;
      if (merge.is_string()) {
        pair = absl::StrSplit(merge.get_ref<const std::string&>(), ' ');
      } else {
        merge.get_to(pair);
      }
      if (pair.size() != 2) {
        return absl::InvalidArgumentError(
            absl::StrCat("merge ", bpe.merges.size() + 1, " is not a pair of tokens"));
      }
      bpe.merges.emplace_back(std::move(pair[0]), std::move(pair[1]));
    }
    ZEROD_ASSIGN_OR_RETURN(tokenizer_.bpe_, Bpe::Create(std::move(bpe)));
    return absl::OkStatus();
  }

  absl::Status ParseNormalizer(std::string_view type) {
    static constexpr std::pair<std::string_view, NormalForm> kForms[] = {
        {"NFC", NormalForm::kNfc},
        {"NFD", NormalForm::kNfd},
        {"NFKC", NormalForm::kNfkc},
        {"NFKD", NormalForm::kNfkd}};
    for (const auto& [name, form] : kForms) {
      if (name != type) continue;
      tokenizer_.normal_forms_.push_back(form);
      return absl::OkStatus();
    }
    return Unsupported(absl::StrCat("the ", type, " normalizer"));
  }

  absl::Status ParsePreTokenizer(const Json& part) {
    const std::string type = TypeOf(part);
    if (byte_level_) return Unsupported(absl::StrCat("a ", type, " pre-tokenizer after ByteLevel"));
    Tokenizer::Step step;
    if (type == "ByteLevel") {
      byte_level_ = true;
      step.add_prefix_space = part.at("add_prefix_space").get<bool>();
      ZEROD_ASSIGN_OR_RETURN(
          step.pattern, Pattern::Compile(Get(part, "use_regex", true) ? kGpt2Pattern : "(?s).+"));
    } else if (type == "Digits") {
      const bool singly = part.at("individual_digits").get<bool>();
      ZEROD_ASSIGN_OR_RETURN(step.pattern, Pattern::Compile(singly ? R"(\p{N})" : R"(\p{N}+)"));
    } else if (type == "Split") {
      const auto behavior = part.at("behavior").get<std::string>();
      step.matches_only = behavior == "Removed" && Get(part, "invert", false);
      if (behavior != "Isolated" && !step.matches_only) {
        return Unsupported(absl::StrCat("a Split with the behavior ", behavior));
      }
      const Json& pattern = part.at("pattern");
      ZEROD_ASSIGN_OR_RETURN(step.pattern,
                             Has(pattern, "String")
                                 ? Pattern::Literal(pattern.at("String").get<std::string>())
                                 : Pattern::Compile(pattern.at("Regex").get<std::string>()));
    } else {
      return Unsupported(absl::StrCat("the ", type, " pre-tokenizer"));
    }
    tokenizer_.steps_.push_back(std::move(step));
    return absl::OkStatus();
  }

  absl::Status ParsePostProcessor(const Json& part) {
    const std::string type = TypeOf(part);
    if (type == "ByteLevel") return absl::OkStatus();  // It changes offsets, and no ids.
    if (type != "TemplateProcessing") {
      return Unsupported(absl::StrCat("the ", type, " post-processor"));
    }
    std::vector<int32_t>* side = &tokenizer_.leading_ids_;
    for (const Json& item : part.at("single")) {
      if (Has(item, "Sequence")) {
        side = &tokenizer_.trailing_ids_;
        continue;
      }
      const auto name = item.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : part.at("special_tokens").at(name).at("ids")) {
        ZEROD_ASSIGN_OR_RETURN(side->emplace_back(), ToId(id));
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddToken(const Json& entry) {
    AddedTokens::Token token{.lstrip = Get(entry, "lstrip", false),
                             .rstrip = Get(entry, "rstrip", false),
                             .single_word = Get(entry, "single_word", false)};
    ZEROD_ASSIGN_OR_RETURN(token.id, ToId(entry.at("id")));
    const auto content = entry.at("content").get<std::string>();
    if (Get(entry, "normalized", !Get(entry, "special", false))) {
      tokenizer_.normalized_tokens_.Add(tokenizer_.Normalized(content), token);
    } else {
      tokenizer_.raw_tokens_.Add(content, token);
    }
    return absl::OkStatus();
  }

  Tokenizer tokenizer_;
  bool byte_level_ = false;
};

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& file) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file, text));
  try {
    absl::StatusOr<Tokenizer> tokenizer = TokenizerJson().Parse(Json::parse(text));
    if (tokenizer.ok()) return tokenizer;
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), ": ", tokenizer.status().message()));
  } catch (const Json::exception& error) {
    const std::pair<std::string_view, std::string_view> tag_and_cause =
        absl::StrSplit(error.what(), absl::MaxSplits("] ", 1));
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " is not a valid tokenizer file: ", tag_and_cause.second));
  }
}

}  // namespace zerod
