#include "data/tokenizer/tokenizer_json.h"

#include <algorithm>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Json = nlohmann::json;
using Prefix = Pipeline::PreTokenizer::Prefix;

// ByteLevel's own way to split, which the file does not spell out.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr int kMaxNesting = 8;
constexpr size_t kMaxSteps = 64;  // Of each stage.
// Each may put a space before every piece of the one before it, and so double the text.
constexpr int kMaxPrefixSteps = 2;
constexpr size_t kMaxSurroundingIds = 1024;
constexpr size_t kMaxAddedTokenBytes = 512;

absl::Status Unsupported(std::string_view part) {
  return absl::InvalidArgumentError(absl::StrCat(
      part, " is not supported: zerod itself reads byte-level and SentencePiece-style BPE"));
}

absl::Status TooMany(size_t limit, std::string_view what) {
  return Unsupported(absl::StrCat("a list of more than ", limit, " ", what));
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

absl::StatusOr<Pattern> ToPattern(const Json& pattern) {
  return Has(pattern, "String") ? Pattern::Literal(pattern.at("String").get<std::string>())
                                : Pattern::Compile(pattern.at("Regex").get<std::string>());
}

absl::Status ParseMetaspace(const Json& part, Pipeline::PreTokenizer& step) {
  step.space = part.at("replacement").get<std::string>();
  if (step.space.empty() || PreviousCharacter(step.space, step.space.size()) != 0) {
    return absl::InvalidArgumentError("Metaspace's replacement is not one character");
  }
  const auto scheme = Get<std::string>(part, "prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    return Unsupported(absl::StrCat("the prepend_scheme ", scheme));
  }
  if (scheme != "never" && Get(part, "add_prefix_space", true)) {
    step.prefix = scheme == "first" ? Prefix::kAtStart : Prefix::kAlways;
  }
  if (Get(part, "split", true)) {
    const std::string space =
        absl::StrCat(absl::ascii_ispunct(step.space[0]) ? "\\" : "", step.space);
    ZEROD_ASSIGN_OR_RETURN(step.pattern, Pattern::Compile(absl::StrCat(space, "[^", space, "]*")));
  }
  return absl::OkStatus();
}

// A value of the wrong type, or a missing one, throws Json::exception.
class Parser {
 public:
  Parser(const TokenizerConfig& config, Pipeline& pipeline)
      : config_(config), pipeline_(pipeline) {}

  absl::Status Parse(const Json& root) {
    ZEROD_RETURN_IF_ERROR(ParseModel(root.at("model")));
    for (const Json* part : Stage(root, "normalizer", "normalizers")) {
      ZEROD_RETURN_IF_ERROR(ParseNormalizer(*part));
    }
    for (const Json* part : Stage(root, "pre_tokenizer", "pretokenizers")) {
      if (config_.tokenizer_class == "GemmaTokenizer") break;  // The class has none.
      ZEROD_RETURN_IF_ERROR(ParsePreTokenizer(*part));
    }
    for (const Json* part : Stage(root, "post_processor", "processors")) {
      ZEROD_RETURN_IF_ERROR(ParsePostProcessor(*part));
    }
    ApplyClass();
    const auto has_prefix = [](const auto& step) { return step.prefix != Prefix::kNever; };
    if (std::ranges::count_if(pipeline_.pre_tokenizers, has_prefix) > kMaxPrefixSteps) {
      return TooMany(kMaxPrefixSteps, "pre-tokenizers that put a space in front");
    }
    ZEROD_ASSIGN_OR_RETURN(pipeline_.bpe, Bpe::Create(bpe_));
    for (const auto& [token, id] : bpe_.vocab) {
      pipeline_.token_bytes[id] = pipeline_.bpe.BytesOf(token);
    }
    return ParseAddedTokens(root);
  }

 private:
  absl::Status ParseModel(const Json& model) {
    // The oldest files do not name their type.
    const auto type = Get<std::string>(model, "type", Has(model, "merges") ? "BPE" : "unnamed");
    if (type != "BPE") return Unsupported(absl::StrCat("the ", type, " model"));
    if (Get(model, "dropout", 0.0) != 0) return Unsupported("BPE dropout");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!Get<std::string>(model, key, "").empty()) return Unsupported(key);
    }

    bpe_.byte_fallback = Get(model, "byte_fallback", false);
    bpe_.ignore_merges = Get(model, "ignore_merges", false);
    bpe_.fuse_unknown = Get(model, "fuse_unk", false);
    if (Has(model, "unk_token")) bpe_.unknown_token = model.at("unk_token").get<std::string>();
    for (const auto& [token, id] : model.at("vocab").get_ref<const Json::object_t&>()) {
      ZEROD_ASSIGN_OR_RETURN(bpe_.vocab[token], ToId(id));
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
            absl::StrCat("merge ", bpe_.merges.size() + 1, " is not a pair of tokens"));
      }
      bpe_.merges.emplace_back(std::move(pair[0]), std::move(pair[1]));
    }
    return absl::OkStatus();
  }

  absl::Status ParseNormalizer(const Json& part) {
    static constexpr std::pair<std::string_view, NormalForm> kForms[] = {
        {"NFC", NormalForm::kNfc},
        {"NFD", NormalForm::kNfd},
        {"NFKC", NormalForm::kNfkc},
        {"NFKD", NormalForm::kNfkd}};
    const std::string type = TypeOf(part);
    if (pipeline_.normalizers.size() == kMaxSteps) return TooMany(kMaxSteps, "normalizers");
    Pipeline::Normalizer& normalizer = pipeline_.normalizers.emplace_back();
    for (const auto& [name, form] : kForms) {
      if (name == type) normalizer.form = form;
    }
    if (type == "Prepend") {
      normalizer.prefix = part.at("prepend").get<std::string>();
    } else if (type == "Replace") {
      ZEROD_ASSIGN_OR_RETURN(normalizer.pattern, ToPattern(part.at("pattern")));
      normalizer.replacement = part.at("content").get<std::string>();
    } else if (!normalizer.form.has_value()) {
      return Unsupported(absl::StrCat("the ", type, " normalizer"));
    }
    return absl::OkStatus();
  }

  absl::Status ParsePreTokenizer(const Json& part) {
    const std::string type = TypeOf(part);
    if (bpe_.byte_level) {
      return Unsupported(absl::StrCat("a ", type, " pre-tokenizer after ByteLevel"));
    }
    if (pipeline_.pre_tokenizers.size() == kMaxSteps) return TooMany(kMaxSteps, "pre-tokenizers");
    Pipeline::PreTokenizer& step = pipeline_.pre_tokenizers.emplace_back();
    if (type == "ByteLevel") {
      bpe_.byte_level = true;
      if (part.at("add_prefix_space").get<bool>()) step.prefix = Prefix::kAlways;
      if (Get(part, "use_regex", true)) {
        ZEROD_ASSIGN_OR_RETURN(step.pattern, Pattern::Compile(kGpt2Pattern));
      }
    } else if (type == "Metaspace") {
      return ParseMetaspace(part, step);
    } else if (type == "Digits") {
      const bool singly = part.at("individual_digits").get<bool>();
      ZEROD_ASSIGN_OR_RETURN(step.pattern, Pattern::Compile(singly ? R"(\p{N})" : R"(\p{N}+)"));
    } else if (type == "Split") {
      const auto behavior = part.at("behavior").get<std::string>();
      step.matches_only = behavior == "Removed" && Get(part, "invert", false);
      if (behavior != "Isolated" && !step.matches_only) {
        return Unsupported(absl::StrCat("a Split with the behavior ", behavior));
      }
      ZEROD_ASSIGN_OR_RETURN(step.pattern, ToPattern(part.at("pattern")));
    } else {
      return Unsupported(absl::StrCat("the ", type, " pre-tokenizer"));
    }
    return absl::OkStatus();
  }

  absl::Status ParsePostProcessor(const Json& part) {
    const std::string type = TypeOf(part);
    if (type == "ByteLevel") return absl::OkStatus();  // It changes offsets, and no ids.
    if (type != "TemplateProcessing") {
      return Unsupported(absl::StrCat("the ", type, " post-processor"));
    }
    std::vector<int32_t>* side = &pipeline_.leading_ids;
    for (const Json& item : part.at("single")) {
      if (Has(item, "Sequence")) {
        side = &pipeline_.trailing_ids;
        continue;
      }
      const auto name = item.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : part.at("special_tokens").at(name).at("ids")) {
        if (pipeline_.leading_ids.size() + pipeline_.trailing_ids.size() == kMaxSurroundingIds) {
          return TooMany(kMaxSurroundingIds, "tokens around a text");
        }
        ZEROD_ASSIGN_OR_RETURN(side->emplace_back(), ToId(id));
      }
    }
    return absl::OkStatus();
  }

  // These classes of `transformers` let tokenizer_config.json say where a space is put in front.
  void ApplyClass() {
    const std::string& name = config_.tokenizer_class;
    if (name == "LlamaTokenizer" && !bpe_.byte_level) {
      const Prefix prefix = config_.legacy ? Prefix::kAlways : Prefix::kAtStart;
      pipeline_.normalizers.clear();
      pipeline_.pre_tokenizers.clear();
      pipeline_.pre_tokenizers.push_back(
          {.space = "▁", .prefix = config_.add_prefix_space == false ? Prefix::kNever : prefix});
    } else if ((name == "GPT2Tokenizer" || name == "Qwen2Tokenizer") && bpe_.byte_level &&
               config_.add_prefix_space.has_value()) {
      pipeline_.pre_tokenizers.back().prefix =
          *config_.add_prefix_space ? Prefix::kAlways : Prefix::kNever;
    }
  }

  absl::Status ParseAddedTokens(const Json& root) {
    if (Has(root, "added_tokens")) {
      for (const Json& value : root.at("added_tokens")) {
        AddedTokenEntry entry = ToAddedToken(value);
        ZEROD_ASSIGN_OR_RETURN(entry.token.id, ToId(value.at("id")));
        Add(std::move(entry));
      }
    }
    for (const AddedTokenEntry& entry : config_.added_tokens) Add(entry);
    for (const auto& [name, entry] : config_.named_tokens) {
      AddSpecial(entry);
      if (const auto found = added_.find(entry.content);
          name == "eos_token" && found != added_.end()) {
        pipeline_.eos_id = found->second.token.id;
      }
    }
    for (const AddedTokenEntry& entry : config_.extra_tokens) AddSpecial(entry);

    for (const auto& [content, entry] : added_) {
      ZEROD_ASSIGN_OR_RETURN(
          const std::string sought,
          entry.normalized ? pipeline_.Normalized(content, Place::kStart) : content);
      if (sought.size() > kMaxAddedTokenBytes) {
        return Unsupported(
            absl::StrCat("an added token of more than ", kMaxAddedTokenBytes, " bytes"));
      }
      pipeline_.added_ids.insert(entry.token.id);
      (entry.normalized ? pipeline_.normalized_tokens : pipeline_.raw_tokens)
          .Add(sought, entry.token);
    }
    return absl::OkStatus();
  }

  // One that is in the vocabulary keeps the id that it has there.
  void Add(AddedTokenEntry entry) {
    if (const auto found = bpe_.vocab.find(entry.content); found != bpe_.vocab.end()) {
      entry.token.id = found->second;
    }
    pipeline_.token_bytes[entry.token.id] = entry.content;
    AddedTokenEntry& added = added_[entry.content];
    added = std::move(entry);
  }

  // A special token that is new to the tokenizer gets the next free id.
  void AddSpecial(AddedTokenEntry entry) {
    if (entry.content.empty() || added_.contains(entry.content)) return;
    if (entry.is_default && !bpe_.vocab.contains(entry.content)) return;
    free_id_ = std::max(free_id_, static_cast<int32_t>(pipeline_.token_bytes.size()));
    while (pipeline_.token_bytes.contains(free_id_)) ++free_id_;
    entry.token.id = free_id_;
    Add(std::move(entry));
  }

  const TokenizerConfig& config_;
  Pipeline& pipeline_;
  Bpe::Definition bpe_;
  std::map<std::string, AddedTokenEntry> added_;  // By content.
  int32_t free_id_ = 0;                           // Where the last search for one ended.
};

}  // namespace

absl::StatusOr<Pipeline> ReadTokenizerJson(const std::filesystem::path& file,
                                           const TokenizerConfig& config) {
  Pipeline pipeline;
  ZEROD_RETURN_IF_ERROR(ReadTokenizerFile(
      file, [&](const Json& root) { return Parser(config, pipeline).Parse(root); }));
  return pipeline;
}

}  // namespace zerod
