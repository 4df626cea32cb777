#include "data/rows/examples.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/rows/row_shapes.h"
#include "data/token_cache.h"
#include "models/hf/folder_layout.h"

namespace zerod {
namespace {

constexpr char kLostBytes[] = "bytes for which the tokenizer has no token are lost";
constexpr char kUnusedKwargs[] = "chat_template_kwargs are not used, since no chat template is";

absl::Status CheckVocabulary(std::span<const int32_t> ids, int64_t vocab) {
  const auto outside =
      std::ranges::find_if(ids, [vocab](int32_t id) { return id < 0 || id >= vocab; });
  if (outside == ids.end()) return absl::OkStatus();
  return BadData("token ", *outside, " is outside the model's vocabulary of ", vocab,
                 ". tokenizer.json or eos_token_id does not fit the model");
}

// Encodes the start of a document. A text that has its own start token gets no second one.
absl::Status EncodeStart(const Tokenizer& tokenizer, std::string_view text, Encoding& out) {
  ZEROD_RETURN_IF_ERROR(tokenizer.Encode(text, out));
  const std::vector<int32_t>& leading = tokenizer.leading_ids();
  if (std::ranges::mismatch(leading, out.ids).in1 != leading.end()) {
    out.ids.insert(out.ids.begin(), leading.begin(), leading.end());
  }
  return absl::OkStatus();
}

// A text that has its own end token gets no second one.
void AppendEnd(const Tokenizer& tokenizer, std::optional<int64_t> eos, std::vector<int32_t>& ids) {
  const std::vector<int32_t>& trailing = tokenizer.trailing_ids();
  const auto has_ended = [&] { return !ids.empty() && ids.back() == eos; };
  for (const int32_t id : trailing) {
    if (id != eos || !has_ended()) ids.push_back(id);
  }
  if (eos && !has_ended()) ids.push_back(static_cast<int32_t>(*eos));
}

bool HasAnswerToTrainOn(const ChatRow& chat) {
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    const RowJson& message = chat.messages[i];
    if (message.at("role") != "assistant" || std::ranges::binary_search(chat.mask.messages, i))
      continue;
    if (!message.at("content").get_ref<const std::string&>().empty() ||
        message.contains("tool_calls"))
      return true;
  }
  return false;
}

bool HasTarget(const Example& example) {
  return example.labels.size() > 1 && std::any_of(example.labels.begin() + 1, example.labels.end(),
                                                  [](int32_t label) { return label != kNoTarget; });
}

}  // namespace

absl::StatusOr<RowJson> ParseTemplateKwargs(std::string_view text) {
  if (text.empty()) return RowJson::object();
  int64_t line = 0;
  absl::StatusOr<RowJson> kwargs = ParseRowJson(text, line);
  if (kwargs.ok() && kwargs->is_object()) return kwargs;
  return BadData(
      R"(--chat-template-kwargs must be a JSON object, such as '{"enable_thinking": false}')");
}

// Encodes one row.
class ExampleMaker::RowEncoder {
 public:
  RowEncoder(ExampleMaker& maker, const std::string& where, ExampleBatch& out)
      : maker_(maker), request_(maker.request_), where_(where), out_(out) {}

  absl::Status Encode(ShapedRow& row) {
    for (const std::string& key : row.unused_keys) out_.warnings.AddUnusedKey(key, where_);
    if (!row.trained) return Skip("it is marked as not to be trained on");
    ZEROD_ASSIGN_OR_RETURN(kwargs_, ParseTemplateKwargs(request_.template_kwargs));
    for (const auto& [name, value] : row.template_kwargs.items()) {
      if (!value.is_null()) kwargs_[name] = value;
    }
    ZEROD_RETURN_IF_ERROR(std::visit(*this, row.content));
    if (!kwargs_.empty()) Warn(kUnusedKwargs);
    return absl::OkStatus();
  }

  absl::Status operator()(IdRow& row) {
    if (row.had_labelled_padding) Warn("labels where attention_mask is 0 are not trained on");
    if (row.was_cut) Warn(absl::StrCat("cut short to ", request_.max_row_tokens, " tokens"));
    out_.list.push_back({Example::Kind::kWholeRow, std::move(row.ids), std::move(row.labels)});
    return absl::OkStatus();
  }

  absl::Status operator()(const TextRow& row) {
    if (row.text.empty()) return Skip("its text is empty");
    ZEROD_RETURN_IF_ERROR(maker_.tokenizer().status());
    Encoding encoding;
    ZEROD_RETURN_IF_ERROR(EncodeStart(tokenizer(), row.text, encoding));
    AppendEnd(tokenizer(), request_.eos_token, encoding.ids);
    ZEROD_RETURN_IF_ERROR(CheckVocabulary(encoding.ids, request_.vocab));
    if (encoding.lost_bytes > 0) Warn(kLostBytes);
    if (encoding.ids.size() < 2) return Skip("it has no target");
    if (encoding.ids.size() > limit()) {
      Warn(absl::StrCat("longer than --seq-len ", limit(), ", so split into several rows"));
    }
    // A last part of one token would have nothing to predict.
    for (std::span<const int32_t> rest = encoding.ids; rest.size() > 1;) {
      const std::span<const int32_t> part = rest.first(std::min(rest.size(), limit()));
      out_.list.push_back({.ids{part.begin(), part.end()}, .labels{part.begin(), part.end()}});
      rest = rest.subspan(part.size());
    }
    return absl::OkStatus();
  }

  absl::Status operator()(const CompletionRow& row) {
    if (row.completion.empty()) return Skip("its answer is empty");
    if (row.prompt.empty()) Warn("its prompt is empty");
    Example example;
    ZEROD_RETURN_IF_ERROR(AppendTurn(row.prompt, row.completion, example));
    return Finish(std::move(example));
  }

  absl::Status operator()(const InstructionRow& row) {
    if (row.turns.back().output.empty()) return Skip("its answer is empty");
    if (row.turns.back().instruction.empty()) Warn("its instruction is empty");
    ZEROD_RETURN_IF_ERROR(maker_.tokenizer().status());
    if (absl::IsNotFound(maker_.chat_template().status()) && request_.chat_template.empty()) {
      return AddUnderHeadings(row);
    }
    ChatRow chat;
    if (!row.system.empty()) chat.Add("system", row.system);
    for (const InstructionRow::Turn& turn : row.turns) {
      chat.Add("user",
               absl::StrCat(turn.instruction, turn.input.empty() ? "" : "\n\n", turn.input));
      chat.Add("assistant", turn.output);
    }
    return (*this)(chat);
  }

  absl::Status operator()(const ChatRow& row) {
    if (!HasAnswerToTrainOn(row)) {
      return Skip("it has no answer from the assistant to train on");
    }
    ZEROD_RETURN_IF_ERROR(maker_.chat_template().status());
    ZEROD_ASSIGN_OR_RETURN(ChatEncoding chat,
                           maker_.chat_template()->Encode(
                               row.messages, row.tools, std::exchange(kwargs_, nullptr), row.mask));
    for (const std::string& text : chat.omissions.texts)
      Warn("the chat template leaves out " + text);
    chat.omissions.keys.insert(row.unused_keys.begin(), row.unused_keys.end());
    for (const std::string& key : chat.omissions.keys) out_.warnings.AddUnusedKey(key, where_);
    if (row.has_nulls) {
      Warn(
          "its tools or their arguments have keys that are null, and the model sees those. If "
          "Arrow or `datasets` added them, remove them, or train on the Parquet file");
    }
    if (chat.end_token) {
      out_.end_tokens.insert(*chat.end_token);
    } else {
      Warn("its last answer ends with no special token, so the model does not learn to stop there");
    }
    if (chat.lost_bytes > 0) Warn(kLostBytes);
    Example example{.ids = chat.ids, .labels = std::move(chat.ids)};
    for (size_t i = 0; i < example.ids.size(); ++i) {
      if (!chat.is_target[i]) example.labels[i] = kNoTarget;
    }
    return Finish(std::move(example));
  }

 private:
  const Tokenizer& tokenizer() { return *maker_.tokenizer(); }
  size_t limit() const { return request_.example_row_tokens; }
  void Warn(const std::string& what) { out_.warnings.AddForRow(what, where_); }

  absl::Status Skip(std::string_view why) {
    Warn(absl::StrCat("skipped: ", why));
    ++out_.skipped_rows;
    kwargs_ = nullptr;
    return absl::OkStatus();
  }

  absl::Status AddUnderHeadings(const InstructionRow& row) {
    Example example;
    std::string before = row.system.empty() ? "" : row.system + "\n\n";
    for (const InstructionRow::Turn& turn : row.turns) {
      const std::string prompt = absl::StrCat(before, "### Instruction:\n", turn.instruction,
                                              turn.input.empty() ? "" : "\n\n### Input:\n",
                                              turn.input, "\n\n### Response:\n");
      ZEROD_RETURN_IF_ERROR(AppendTurn(prompt, turn.output, example));
      before = "\n\n";
    }
    return Finish(std::move(example));
  }

  // The two are encoded as one text, as the model would meet them. The targets begin at the first
  // token that the prompt alone does not have, so a token that spans both is one.
  absl::Status AppendTurn(const std::string& prompt, const std::string& answer, Example& example) {
    ZEROD_RETURN_IF_ERROR(maker_.tokenizer().status());
    const auto encode = [&](const std::string& text, Encoding& out) {
      return example.ids.empty() ? EncodeStart(tokenizer(), text, out)
                                 : tokenizer().Encode(text, out);
    };
    Encoding alone;
    Encoding whole;
    ZEROD_RETURN_IF_ERROR(encode(prompt, alone));
    ZEROD_RETURN_IF_ERROR(encode(prompt + answer, whole));
    if (whole.lost_bytes > 0) Warn(kLostBytes);
    const auto context = std::ranges::mismatch(whole.ids, alone.ids).in1 - whole.ids.begin();
    // Generation stops at the tokenizer's own end token.
    const std::optional<int64_t> own_eos = tokenizer().eos_id();
    const std::optional<int64_t> eos = own_eos ? own_eos : request_.eos_token;
    AppendEnd(tokenizer(), eos, whole.ids);
    if (eos) out_.end_tokens.insert(static_cast<int32_t>(*eos));
    example.ids.insert(example.ids.end(), whole.ids.begin(), whole.ids.end());
    example.labels.insert(example.labels.end(), context, kNoTarget);
    example.labels.insert(example.labels.end(), whole.ids.begin() + context, whole.ids.end());
    return absl::OkStatus();
  }

  absl::Status Finish(Example example) {
    ZEROD_RETURN_IF_ERROR(CheckVocabulary(example.ids, request_.vocab));
    if (!HasTarget(example)) return Skip("it has no target");
    if (example.ids.size() > limit()) {
      for (std::vector<int32_t>* tokens : {&example.ids, &example.labels}) {
        tokens->resize(limit());
        tokens->shrink_to_fit();
      }
      if (!HasTarget(example)) {
        return Skip(absl::StrCat("too long, with no target within --seq-len ", limit()));
      }
      Warn(absl::StrCat("too long, and cut short to --seq-len ", limit()));
    }
    out_.list.push_back(std::move(example));
    return absl::OkStatus();
  }

  ExampleMaker& maker_;
  const DataRequest& request_;
  const std::string& where_;
  ExampleBatch& out_;
  RowJson kwargs_;  // For the chat template, until it has taken them.
};

const absl::StatusOr<Tokenizer>& ExampleMaker::tokenizer() {
  std::call_once(tokenizer_loaded_, [this] {
    const bool may_ask = request_.transformers && HasTokenizer(ListModelFiles(request_.model_dir));
    const bool prefers = may_ask && request_.prefers_transformers;
    if (!prefers) tokenizer_ = Tokenizer::LoadFolder(request_.model_dir);
    // Nobody could read a file that is cut short, or that Git LFS has yet to fetch.
    const std::string_view why = tokenizer_.status().message();
    if (tokenizer_.ok() || !may_ask || absl::StrContains(why, "parse error") ||
        absl::StrContains(why, "Git LFS"))
      return;
    if (!prefers) why_foreign_ = why;
    tokenizer_ = Tokenizer::LoadThrough(request_.transformers, request_.model_dir);
    if (tokenizer_.ok()) return;
    tokenizer_ = BadData(why_foreign_, prefers ? "" : ". ",
                         "transformers cannot load the tokenizer: ", tokenizer_.status().message());
    why_foreign_.clear();
  });
  return tokenizer_;
}

std::vector<std::string> ExampleMaker::ListFallbacks() const {
  std::vector<std::string> lines;
  if (!why_foreign_.empty()) {
    lines.push_back("transformers runs the tokenizer, which is slower: " + why_foreign_);
  }
  if (template_.ok() && !template_->why_foreign().empty()) {
    lines.push_back("transformers renders the chats, which is slower: " + template_->why_foreign());
  }
  return lines;
}

const absl::StatusOr<ChatTemplate>& ExampleMaker::chat_template() {
  std::call_once(template_loaded_, [this] {
    if (tokenizer().ok()) {
      template_ = ChatTemplate::Load(request_.model_dir, *tokenizer(), request_.chat_template,
                                     request_.transformers);
    } else {
      template_ = tokenizer().status();
    }
  });
  return template_;
}

absl::Status ExampleMaker::AddText(std::string_view piece, bool first, bool last,
                                   const std::filesystem::path& file, ExampleBatch& out) {
  ZEROD_RETURN_IF_ERROR(tokenizer().status());
  Encoding encoding;
  if (first && !request_.template_kwargs.empty()) out.warnings.Add(kUnusedKwargs, file.native());
  absl::Status status = first ? EncodeStart(*tokenizer_, piece, encoding)
                              : tokenizer_->EncodeContinuation(piece, encoding);
  if (last) AppendEnd(*tokenizer_, request_.eos_token, encoding.ids);
  status.Update(CheckVocabulary(encoding.ids, request_.vocab));
  if (!status.ok()) return BadData(file.native(), ": ", status.message());
  if (encoding.lost_bytes > 0) out.warnings.Add(kLostBytes, file.native());
  out.list.push_back({.kind = Example::Kind::kRunningText, .ids = std::move(encoding.ids)});
  return absl::OkStatus();
}

absl::Status ExampleMaker::AddRow(const Record& record, const std::filesystem::path& file,
                                  ExampleBatch& out) {
  ZEROD_ASSIGN_OR_RETURN(ShapedRow row, ShapeRow(record, file, request_));
  const std::string where = record.place.In(file);
  const absl::Status status = RowEncoder(*this, where, out).Encode(row);
  return status.ok() ? status : BadData(where, ": ", status.message());
}

}  // namespace zerod
