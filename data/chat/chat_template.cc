#include "data/chat/chat_template.h"

#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "data/chat/answers.h"
#include "data/chat/messages.h"
#include "data/chat/template_files.h"
#include "data/jinja/error.h"
#include "data/jinja/format.h"
#include "data/jinja/template.h"
#include "data/tokenizer/tokenizer_config.h"
#include "models/hf/transformers.h"

namespace zerod {

using jinja::Value;

namespace {

struct LoadedTemplate {
  std::string source;
  AnswerFinder finder;
};

// Their names point into `kwargs`.
absl::StatusOr<jinja::Variables> VariablesIn(const Value& kwargs) {
  jinja::Variables variables;
  if (kwargs.is_absent()) return variables;
  if (!kwargs.is(Value::Kind::kDict)) {
    return absl::InvalidArgumentError("chat_template_kwargs must be an object");
  }
  for (size_t i = 0; i < kwargs.keys().size(); ++i) {
    const std::string& name = kwargs.keys()[i].string();
    if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
      return absl::InvalidArgumentError(absl::StrCat("chat_template_kwargs cannot have '", name,
                                                     "', which zerod sets from the row"));
    }
    variables.emplace_back(name, kwargs.items()[i]);
  }
  return variables;
}

std::optional<int32_t> EndTokenOf(const ChatEncoding& chat, const Tokenizer& tokenizer) {
  for (size_t i = chat.ids.size(); i-- > 0;) {
    // Generation tags may take in the line break after it.
    if (!chat.is_target[i] ||
        absl::StripAsciiWhitespace(tokenizer.Decode({&chat.ids[i], 1})).empty())
      continue;
    return tokenizer.IsAdded(chat.ids[i]) ? std::optional(chat.ids[i]) : std::nullopt;
  }
  return std::nullopt;
}

absl::StatusOr<jinja::Rendering> RenderThrough(Transformers& transformers, std::string_view source,
                                               const jinja::Variables& variables) {
  nlohmann::json texts =
      nlohmann::json::object();  // As text, objects keep the order of their keys.
  for (const auto& [name, value] : variables) texts.emplace(name, jinja::ToJson(value, {}));
  ZEROD_ASSIGN_OR_RETURN(const nlohmann::json reply,
                         transformers.Call("render", {{"template", source}, {"variables", texts}}));
  jinja::Rendering rendering{.text = reply.at("text")};
  for (const nlohmann::json& span : reply.at("generations")) {
    rendering.generations.push_back({span.at(0), span.at(1)});
  }
  return rendering;
}

}  // namespace

struct ChatTemplate::State {
  explicit State(Tokenizer tokenizer) : tokenizer(std::move(tokenizer)) {}

  Tokenizer tokenizer;
  std::map<std::string, std::string> named_tokens;
  mutable absl::Mutex mutex;
  std::string why_foreign ABSL_GUARDED_BY(mutex);
  std::optional<LoadedTemplate> usual;
  std::optional<LoadedTemplate> for_tools;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& model_dir,
                                                const Tokenizer& tokenizer,
                                                const std::filesystem::path& file,
                                                const std::shared_ptr<Transformers>& transformers) {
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

  const auto state = std::make_shared<State>(tokenizer);
  if (const auto* names = tokenizer.foreign_names()) {
    state->named_tokens = *names;
  } else {
    ZEROD_ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(model_dir));
    for (const auto& [name, token] : config.named_tokens) state->named_tokens[name] = token.content;
  }
  try {
    jinja::Variables special_tokens;
    for (const auto& [name, token] : state->named_tokens) {
      special_tokens.emplace_back(name, Value::String(token));
    }
    for (const auto& [name, source] : sources) {
      if (name != "default" && name != "tool_use") continue;
      const jinja::Template::Fallback fallback = [transformers, text = source.text, &own = *state](
                                                     const jinja::Variables& variables,
                                                     std::string_view why) {
        const absl::MutexLock lock(own.mutex);
        if (own.why_foreign.empty()) own.why_foreign = why;
        return RenderThrough(*transformers, text, variables);
      };
      ZEROD_ASSIGN_OR_RETURN(
          auto compiled,
          jinja::Template::Compile(source.text, source.origin, transformers ? fallback : nullptr));
      (name == "default" ? state->usual : state->for_tools) = LoadedTemplate{
          source.text, {std::make_shared<jinja::Template>(std::move(compiled)), special_tokens}};
    }
  } catch (const jinja::Error& error) {
    return absl::InvalidArgumentError(absl::StrCat(model_dir.string(), ": ", error.message));
  }
  return ChatTemplate(state);
}

std::string ChatTemplate::why_foreign() const {
  const absl::MutexLock lock(state_->mutex);
  return state_->why_foreign;
}

absl::StatusOr<ChatEncoding> ChatTemplate::Encode(const nlohmann::ordered_json& messages,
                                                  const nlohmann::ordered_json& tools,
                                                  const nlohmann::ordered_json& kwargs,
                                                  const LossMask& mask) const try {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ChatMessage> checked, ReadMessages(messages));
  ZEROD_ASSIGN_OR_RETURN(const Value offered, jinja::FromJson(tools));
  if (!offered.is_absent() && !offered.is_list()) {
    return absl::InvalidArgumentError("the tools are not a list");
  }
  // Some templates would announce an empty list, which in a table only stands for none.
  const Chat chat{checked, offered.IsTrue() ? offered : Value::None()};
  const LoadedTemplate& chosen =
      offered.IsTrue() && state_->for_tools ? *state_->for_tools : *state_->usual;
  ZEROD_ASSIGN_OR_RETURN(const Value given, jinja::FromJson(kwargs));
  ZEROD_ASSIGN_OR_RETURN(const jinja::Variables variables, VariablesIn(given));
  std::optional<AnswerFinder> adapted;
  const AnswerFinder& finder =
      variables.empty() ? chosen.finder : adapted.emplace(chosen.finder.With(variables));

  ZEROD_ASSIGN_OR_RETURN(RenderedChat rendered, finder.Render(chat));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Span> targets,
                         TargetSpans(finder, chat, rendered, mask));
  ChatEncoding result{.omissions = FindOmissions(finder, chat, rendered)};
  for (const auto& [name, value] : variables) {
    if (absl::StrContains(chosen.source, name)) continue;
    result.omissions.keys.insert(absl::StrCat("chat_template_kwargs.", name));
  }
  Encoding encoding;
  ZEROD_RETURN_IF_ERROR(
      state_->tokenizer.EncodeAndMark(rendered.text, targets, encoding, result.is_target));
  result.text = std::move(rendered.text);
  result.ids = std::move(encoding.ids);
  result.lost_bytes = encoding.lost_bytes;
  result.end_token = EndTokenOf(result, state_->tokenizer);
  return result;
} catch (const jinja::Error& error) {  // A value that was made from the chat is too large.
  return absl::InvalidArgumentError(error.message);
}

}  // namespace zerod
