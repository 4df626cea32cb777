#include "data/chat/chat_template.h"

#include <map>
#include <optional>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/chat/answers.h"
#include "data/chat/messages.h"
#include "data/chat/template_files.h"
#include "data/jinja/error.h"
#include "data/jinja/template.h"
#include "data/tokenizer/tokenizer_config.h"

namespace zerod {

using jinja::Value;

struct ChatTemplate::State {
  Tokenizer tokenizer;
  TokenizerConfig config;
  std::optional<AnswerFinder> usual;
  std::optional<AnswerFinder> for_tools;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& model_dir,
                                                const Tokenizer& tokenizer,
                                                const std::filesystem::path& file) {
  std::map<std::string, TemplateSource> sources;
  if (file.empty()) {
    ZEROD_ASSIGN_OR_RETURN(sources, ReadChatTemplates(model_dir));
  } else {
    ZEROD_ASSIGN_OR_RETURN(sources["default"], ReadTemplateFile(file));
  }
  if (!sources.contains("default")) {
    return absl::NotFoundError(absl::StrCat(model_dir.string(), " has no ",
                                            sources.empty() ? "" : "default ",
                                            "chat template. Give one with --chat-template FILE"));
  }

  const auto state = std::make_shared<State>(State{tokenizer});
  ZEROD_ASSIGN_OR_RETURN(state->config, ReadTokenizerConfig(model_dir));
  try {
    jinja::Variables special_tokens;
    for (const auto& [name, token] : state->config.named_tokens) {
      special_tokens.emplace_back(name, Value::String(token.content));
    }
    for (const auto& [name, source] : sources) {
      if (name != "default" && name != "tool_use") continue;
      ZEROD_ASSIGN_OR_RETURN(auto compiled, jinja::Template::Compile(source.text, source.origin));
      (name == "default" ? state->usual : state->for_tools)
          .emplace(std::move(compiled), special_tokens);
    }
  } catch (const jinja::Error& error) {
    return absl::InvalidArgumentError(absl::StrCat(model_dir.string(), ": ", error.message));
  }
  return ChatTemplate(state);
}

absl::StatusOr<ChatEncoding> ChatTemplate::Encode(const nlohmann::ordered_json& messages,
                                                  const nlohmann::ordered_json& tools) const {
  RenderedChat chat;
  try {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<ChatMessage> checked, ReadMessages(messages));
    ZEROD_ASSIGN_OR_RETURN(Value offered, jinja::FromJson(tools));
    if (!offered.is_absent() && !offered.is_list()) {
      return absl::InvalidArgumentError("the tools are not a list");
    }
    // Some templates would announce an empty list, which in a table only stands for none.
    if (!offered.IsTrue()) offered = Value::None();
    const bool for_tools = offered.IsTrue() && state_->for_tools.has_value();
    ZEROD_ASSIGN_OR_RETURN(
        chat, (for_tools ? state_->for_tools : state_->usual)->Render(checked, offered));
  } catch (const jinja::Error& error) {  // A value that was made from the chat is too large.
    return absl::InvalidArgumentError(error.message);
  }
  Encoding encoding;
  std::vector<bool> is_target;
  ZEROD_RETURN_IF_ERROR(
      state_->tokenizer.EncodeAndMark(chat.text, chat.answers, encoding, is_target));
  return ChatEncoding{std::move(chat.text), std::move(encoding.ids), std::move(is_target),
                      encoding.lost_bytes, chat.system_left_out};
}

}  // namespace zerod
