#include "data/tokenizer/tokenizer_config.h"

#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "models/spec/architectures.h"
#include "storage/files.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

struct ClassDefault {
  std::string_view tokenizer_class;
  std::string_view name;
  std::string_view content;
};
constexpr ClassDefault kClassDefaults[] = {{"GPT2Tokenizer", "bos_token", "<|endoftext|>"},
                                           {"GPT2Tokenizer", "eos_token", "<|endoftext|>"},
                                           {"GPT2Tokenizer", "unk_token", "<|endoftext|>"},
                                           {"GemmaTokenizer", "bos_token", "<bos>"},
                                           {"GemmaTokenizer", "eos_token", "<eos>"},
                                           {"GemmaTokenizer", "pad_token", "<pad>"},
                                           {"GemmaTokenizer", "unk_token", "<unk>"},
                                           {"LlamaTokenizer", "bos_token", "<s>"},
                                           {"LlamaTokenizer", "eos_token", "</s>"},
                                           {"LlamaTokenizer", "unk_token", "<unk>"},
                                           {"Qwen2Tokenizer", "eos_token", "<|endoftext|>"},
                                           {"Qwen2Tokenizer", "pad_token", "<|endoftext|>"},
                                           {"Qwen2Tokenizer", "unk_token", "<|endoftext|>"}};

std::optional<bool> Flag(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return std::nullopt;
  return found->get<bool>();
}

std::string Text(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? "" : found->get<std::string>();
}

std::string ChooseClass(std::string_view named, std::string_view model_type) {
  const Architecture* model = FindArchitecture(model_type);
  if (model != nullptr && (named.empty() || model->overrides_tokenizer_class)) {
    named = model->tokenizer_class;
  }
  return std::string(absl::StripSuffix(named, "Fast"));
}

void ReadSpecialTokens(const Json& root, TokenizerConfig& config) {
  for (const auto& [key, value] : root.get_ref<const Json::object_t&>()) {
    if (key == "additional_special_tokens" || key == "extra_special_tokens") {
      if (value.is_object()) {
        for (const auto& [name, token] : value.get_ref<const Json::object_t&>()) {
          config.named_tokens[name] = ToAddedToken(token);
        }
      } else {
        for (const Json& token : value) config.extra_tokens.push_back(ToAddedToken(token));
      }
    } else if (key.ends_with("_token") && (value.is_string() || value.is_object())) {
      config.named_tokens[key] = ToAddedToken(value);
    } else if (value.is_null()) {
      config.named_tokens.erase(key);
    }
  }
}

absl::Status ReadAddedTokens(const Json& by_id, TokenizerConfig& config) {
  for (const auto& [id, value] : by_id.get_ref<const Json::object_t&>()) {
    AddedTokenEntry& entry = config.added_tokens.emplace_back(ToAddedToken(value));
    if (!absl::SimpleAtoi(id, &entry.token.id) || entry.token.id < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", id, "' in added_tokens_decoder is not a token's id"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

AddedTokenEntry ToAddedToken(const Json& entry) {
  if (entry.is_string()) return {.content = entry.get<std::string>()};
  return {.content = entry.at("content").get<std::string>(),
          .token = {.lstrip = Flag(entry, "lstrip").value_or(false),
                    .rstrip = Flag(entry, "rstrip").value_or(false),
                    .single_word = Flag(entry, "single_word").value_or(false)},
          .normalized = Flag(entry, "normalized").value_or(Flag(entry, "special") != true)};
}

absl::Status ReadTokenizerFile(const std::filesystem::path& file,
                               absl::FunctionRef<absl::Status(const Json&)> read) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file, text));
  if (const absl::Status limits = CheckJsonLimits(text, kMaxTokenizerValues); !limits.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " ", limits.message()));
  }
  try {
    absl::Status status = read(Json::parse(text));
    if (status.ok()) return status;
    return absl::InvalidArgumentError(absl::StrCat(file.string(), ": ", status.message()));
  } catch (const Json::exception& error) {
    const std::pair<std::string_view, std::string_view> tag_and_cause =
        absl::StrSplit(error.what(), absl::MaxSplits("] ", 1));
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " is not a valid tokenizer file: ", tag_and_cause.second));
  }
}

absl::StatusOr<TokenizerConfig> ReadTokenizerConfig(const std::filesystem::path& model_dir) {
  // The model's reader judges config.json, which may hold an Infinity that JSON does not have.
  std::string model_type;
  if (const auto text = ReadFile(model_dir / "config.json", kMaxSettingsBytes); text.ok()) {
    const Json model = Json::parse(*text, nullptr, /*allow_exceptions=*/false);
    if (model.contains("model_type") && model.at("model_type").is_string()) {
      model_type = Text(model, "model_type");
    }
  }

  TokenizerConfig config;
  bool lists_added_tokens = false;
  const auto read_settings = [&](const Json& root) {
    config.tokenizer_class = ChooseClass(Text(root, "tokenizer_class"), model_type);
    for (const auto& [tokenizer_class, name, content] : kClassDefaults) {
      if (tokenizer_class != config.tokenizer_class) continue;
      config.named_tokens[std::string(name)] = {.content = std::string(content),
                                                .is_default = true};
    }
    if (Flag(root, "split_special_tokens") == true) {
      return absl::InvalidArgumentError("split_special_tokens is not supported");
    }
    config.add_prefix_space = Flag(root, "add_prefix_space");
    config.legacy = Flag(root, "legacy") == true;
    ReadSpecialTokens(root, config);
    lists_added_tokens = root.contains("added_tokens_decoder");
    return lists_added_tokens ? ReadAddedTokens(root.at("added_tokens_decoder"), config)
                              : absl::OkStatus();
  };
  const std::filesystem::path settings = model_dir / "tokenizer_config.json";
  ZEROD_RETURN_IF_ERROR(IsFile(settings) ? ReadTokenizerFile(settings, read_settings)
                                         : read_settings(Json::object()));

  const std::filesystem::path older = model_dir / "special_tokens_map.json";
  if (!lists_added_tokens && IsFile(older)) {
    ZEROD_RETURN_IF_ERROR(ReadTokenizerFile(older, [&](const Json& root) {
      ReadSpecialTokens(root, config);
      return absl::OkStatus();
    }));
  }
  return config;
}

}  // namespace zerod
