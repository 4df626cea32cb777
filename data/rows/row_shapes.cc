#include "data/rows/row_shapes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/rows/loss_flags.h"

namespace zerod {
namespace {

enum class Shape { kIds, kChat, kCompletion, kInstruction, kText };

struct Part {
  std::string_view name;
  std::optional<Shape> shape;               // The one that a flag for it asks for.
  std::array<std::string_view, 2> aliases;  // Other usual names of its column.
};

constexpr Part kParts[] = {{"input_ids"},
                           {"labels"},
                           {"attention_mask"},
                           {"completion_mask"},
                           {"assistant_masks", std::nullopt, {"assistant_mask"}},
                           {"loss_mask"},
                           {"messages", Shape::kChat, {"conversations", "conversation"}},
                           {"tools"},
                           {"functions"},
                           {"chat_template_kwargs"},
                           {"system", std::nullopt, {"system_prompt"}},
                           {"prompt", Shape::kCompletion},
                           {"completion", Shape::kCompletion, {"response"}},
                           {"instruction", Shape::kInstruction},
                           {"input", Shape::kInstruction, {"context"}},
                           {"output", Shape::kInstruction, {"response"}},
                           {"history"},
                           {"text", Shape::kText}};

// Of preference data: an answer that is worse than another, and whether an answer is good.
constexpr std::array<std::string_view, 3> kRejectedKeys = {"rejected", "rejected_response",
                                                           "rejected_messages"};
constexpr std::array<std::string_view, 3> kVerdictKeys = {"label", "labels", "kto_tag"};

const Part& PartNamed(std::string_view name) {
  return *std::ranges::find(kParts, name, &Part::name);
}

// A row's values by part, and which of its keys were read.
class Columns {
 public:
  using Entry = RowJson::object_t::value_type;

  Columns(const RowJson& row, const ColumnNames& names)
      : row_(row.get_ref<const RowJson::object_t&>()), names_(names) {}

  std::optional<Shape> ShapeOfFlags() const {
    for (const auto& [part, name] : names_) {
      if (PartNamed(part).shape) return PartNamed(part).shape;
    }
    return std::nullopt;
  }

  std::optional<Shape> FindShape() const {
    if (const std::optional<Shape> asked = ShapeOfFlags()) return asked;
    if (IsSet("input_ids")) return Shape::kIds;
    if (IsSet("messages")) return Shape::kChat;
    if (IsSet("instruction") && Find("output") != nullptr) return Shape::kInstruction;
    if (IsSet("prompt") && Find("completion") != nullptr) return Shape::kCompletion;
    if (IsSet("input") && Find("output") != nullptr) return Shape::kInstruction;
    if (Find("text") != nullptr) return Shape::kText;
    // For an error that says what is missing. A `response` is an output first, since only an
    // instruction gets the chat template, the system prompt and the history.
    if (IsSet("output")) return Shape::kInstruction;
    if (IsSet("completion")) return Shape::kCompletion;
    return std::nullopt;
  }

  bool IsSet(std::string_view part) const {
    const Entry* entry = Find(part);
    return entry != nullptr && !entry->second.is_null();
  }

  bool IsList(std::string_view part) const { return IsSet(part) && Find(part)->second.is_array(); }

  std::string NameOf(std::string_view part) const {
    if (const Entry* entry = Find(part)) return entry->first;
    const auto named = names_.find(part);
    return named != names_.end() ? named->second : std::string(part);
  }

  absl::Status Require(std::string_view part) const {
    if (Find(part) != nullptr) return absl::OkStatus();
    return BadData("the row has no '", NameOf(part), "' (its keys: ", Keys(), "). Name it with --",
                   part, "-column");
  }

  // Null if the row lacks it.
  const RowJson& Read(std::string_view part) {
    static const RowJson kNull;
    const Entry* entry = Find(part);
    if (entry == nullptr) return kNull;
    read_.insert(entry);
    return entry->second;
  }

  absl::StatusOr<RowJson> ReadList(std::string_view part) {
    RowJson value = Read(part);
    ZEROD_RETURN_IF_ERROR(Unquote(NameOf(part), value));
    return value;
  }

  // Empty if it is missing or null.
  absl::StatusOr<std::string> ReadText(std::string_view part) {
    const RowJson& value = Read(part);
    if (value.is_string()) return value.get<std::string>();
    if (value.is_null()) return std::string();
    if (value.is_primitive()) return value.dump();
    return BadData(NameOf(part), " must be a string, but its type is ", value.type_name());
  }

  std::vector<const Entry*> Unread() const {
    std::vector<const Entry*> unread;
    for (const Entry& entry : row_) {
      // A table of several shapes has null in the columns of the others.
      const bool is_filler =
          entry.second.is_null() &&
          std::ranges::find(kParts, entry.first, &Part::name) != std::end(kParts);
      if (!read_.contains(&entry) && !is_filler) unread.push_back(&entry);
    }
    return unread;
  }

  std::string Keys() const {
    constexpr size_t kMostKeys = 12;
    std::vector<std::string> keys;
    for (const Entry& entry : row_) {
      keys.push_back(keys.size() < kMostKeys ? Shortened(entry.first) : "...");
      if (keys.size() > kMostKeys) break;
    }
    return keys.empty() ? "none" : absl::StrJoin(keys, ", ");
  }

 private:
  const Entry* FindColumn(std::string_view name) const {
    const Entry* in_other_case = nullptr;
    for (const Entry& entry : row_) {
      if (entry.first == name) return &entry;
      if (absl::EqualsIgnoreCase(entry.first, name)) in_other_case = &entry;
    }
    return in_other_case;
  }

  const Entry* Find(std::string_view part) const {
    if (const auto named = names_.find(part); named != names_.end())
      return FindColumn(named->second);
    const Entry* entry = FindColumn(part);
    for (const std::string_view alias : PartNamed(part).aliases) {
      if (alias.empty() || (entry != nullptr && !entry->second.is_null())) break;
      if (const Entry* other = FindColumn(alias)) entry = other;
    }
    // A column that a flag gives to one part is not also another.
    for (const auto& [other_part, name] : names_) {
      if (entry == FindColumn(name)) return nullptr;
    }
    return entry;
  }

  const RowJson::object_t& row_;
  const ColumnNames& names_;
  std::set<const Entry*> read_;
};

// The messages of `answers`, after those of `context` if that is not empty.
absl::StatusOr<ChatRow> ReadChat(Columns& row, std::string_view context, std::string_view answers) {
  ChatRow chat;
  if (!context.empty()) {
    ZEROD_RETURN_IF_ERROR(AddMessages(row.NameOf(context), row.Read(context), false, chat));
  }
  ZEROD_RETURN_IF_ERROR(AddMessages(row.NameOf(answers), row.Read(answers), true, chat));
  if (!chat.messages.empty() && chat.messages[0]["role"] != "system") {
    ZEROD_ASSIGN_OR_RETURN(std::string system, row.ReadText("system"));
    if (!system.empty()) chat.Prepend(std::move(system));
  }
  RowJson tools = row.Read("tools");
  if (tools.is_null() && row.IsList("functions")) {  // OpenAI's older form.
    for (const RowJson& function : row.Read("functions")) {
      tools.push_back({{"type", "function"}, {"function", function}});
    }
  }
  ZEROD_RETURN_IF_ERROR(SetTools(std::move(tools), chat));
  return chat;
}

absl::StatusOr<InstructionRow> ReadInstruction(Columns& row) {
  InstructionRow read;
  ZEROD_ASSIGN_OR_RETURN(read.system, row.ReadText("system"));
  ZEROD_ASSIGN_OR_RETURN(const RowJson history, row.ReadList("history"));
  for (const RowJson& turn : history) {
    if (!turn.is_array() || turn.size() != 2 || !turn[0].is_string() || !turn[1].is_string()) {
      return BadData("history must be a list of [question, answer] pairs");
    }
    read.turns.push_back(
        {.instruction = turn[0].get<std::string>(), .output = turn[1].get<std::string>()});
  }
  InstructionRow::Turn& turn = read.turns.emplace_back();
  ZEROD_ASSIGN_OR_RETURN(turn.instruction, row.ReadText("instruction"));
  ZEROD_ASSIGN_OR_RETURN(turn.input, row.ReadText("input"));
  ZEROD_ASSIGN_OR_RETURN(turn.output, row.ReadText("output"));
  if (turn.instruction.empty()) std::swap(turn.instruction, turn.input);
  return read;
}

// Tables hold messages as strings of JSON. Other text that begins with a bracket is just text.
bool HoldsMessages(RowJson value) {
  if (value.is_array()) return true;
  return Unquote("", value).ok() && value.is_array() && !value.empty() && value[0].contains("role");
}

absl::Status ReadContent(Columns& row, Shape shape, const DataRequest& request, ShapedRow& shaped) {
  if (shape == Shape::kIds) {
    const auto column = [&row](std::string_view part) -> const RowJson& { return row.Read(part); };
    ZEROD_ASSIGN_OR_RETURN(shaped.content,
                           ReadIdRow(column, request.vocab, request.max_row_tokens));
  } else if (shape == Shape::kChat) {
    ZEROD_ASSIGN_OR_RETURN(shaped.content, ReadChat(row, "", "messages"));
  } else if (shape == Shape::kText) {
    ZEROD_ASSIGN_OR_RETURN(shaped.content.emplace<TextRow>().text, row.ReadText("text"));
  } else if (shape == Shape::kInstruction) {
    ZEROD_RETURN_IF_ERROR(row.Require("output"));
    if (!row.IsSet("input")) ZEROD_RETURN_IF_ERROR(row.Require("instruction"));
    ZEROD_ASSIGN_OR_RETURN(shaped.content, ReadInstruction(row));
  } else if (HoldsMessages(row.Read("prompt"))) {
    ZEROD_ASSIGN_OR_RETURN(shaped.content, ReadChat(row, "prompt", "completion"));
  } else {
    ZEROD_RETURN_IF_ERROR(row.Require("prompt"));
    ZEROD_RETURN_IF_ERROR(row.Require("completion"));
    auto& pair = shaped.content.emplace<CompletionRow>();
    ZEROD_ASSIGN_OR_RETURN(pair.prompt, row.ReadText("prompt"));
    ZEROD_ASSIGN_OR_RETURN(pair.completion, row.ReadText("completion"));
  }
  return absl::OkStatus();
}

absl::Status RefusePairs(const Columns& row) {
  if (row.ShapeOfFlags()) return absl::OkStatus();
  for (const Columns::Entry* entry : row.Unread()) {
    const auto& [key, value] = *entry;
    if (std::ranges::count(kRejectedKeys, absl::AsciiStrToLower(key)) == 0) continue;
    if (HoldsNothing(value) || !AsZeroOrOne(value).value_or(true)) continue;
    return BadData("it is preference data, with '", key,
                   "', and zerod has no preference loss such as DPO's. To train on the better "
                   "answers alone, name their column, as with --messages-column NAME or "
                   "--output-column NAME");
  }
  return absl::OkStatus();
}

// What says what to train on is honoured or refused. Any other key is unused.
absl::Status ReadOtherKeys(const Columns& row, Shape shape, ShapedRow& shaped) {
  std::optional<bool> trained;
  for (const Columns::Entry* entry : row.Unread()) {
    const auto& [key, value] = *entry;
    if (IsAboutTheLoss(key)) {
      ZEROD_RETURN_IF_ERROR(ReadLossFlag(key, value, trained));
      continue;
    }
    // A text's label is its class.
    if (shape != Shape::kText && std::ranges::count(kVerdictKeys, absl::AsciiStrToLower(key)) > 0) {
      if (value.is_array()) {
        return BadData("its list '", key,
                       "' cannot be honoured. The labels of tokens go in "
                       "'labels', beside input_ids. If it means something else, rename it");
      }
      if (shape != Shape::kIds && AsZeroOrOne(value).has_value()) {
        return BadData("it is preference data, whose '", key,
                       "' says whether the answer is good, and zerod has no preference loss such "
                       "as KTO's. To train on the good answers alone, rename the key to 'train'");
      }
    }
    shaped.unused_keys.push_back(key);
  }
  shaped.trained = trained.value_or(true);
  return absl::OkStatus();
}

// As pandas writes one by default, or with another `orient` than "records".
bool IsWholeTable(const RowJson& json) {
  const auto is_numbered = [](const RowJson& value) {
    return value.is_object() && !value.empty() &&
           std::ranges::all_of(value.begin().key(), absl::ascii_isdigit);
  };
  const auto is_column = [&json](const RowJson& value) {
    if (value.size() != json.front().size() || value.empty()) return false;
    return value.is_array() ? value[0].is_string() : value.is_object() && json.size() > 1;
  };
  return !json.empty() &&
         (is_numbered(json) || std::ranges::all_of(json, is_numbered) ||
          std::ranges::all_of(json, is_column) ||
          (json.contains("data") && (json.contains("columns") || json.contains("schema"))));
}

absl::StatusOr<ShapedRow> ReadObject(const RowJson& json, const DataRequest& request) {
  Columns row(json, request.columns);
  ZEROD_RETURN_IF_ERROR(RefusePairs(row));
  const std::optional<Shape> shape = row.FindShape();
  if (!shape) {
    return BadData(
        "the row's keys (", row.Keys(),
        ") are not text; prompt and completion; instruction and output; messages; "
        "conversations; or input_ids. Name its columns, as with --text-column NAME or "
        "--instruction-column NAME --output-column NAME. A table must begin with its header");
  }
  for (const auto& [part, name] : request.columns) ZEROD_RETURN_IF_ERROR(row.Require(part));
  ShapedRow shaped;
  ZEROD_RETURN_IF_ERROR(ReadContent(row, *shape, request, shaped));
  ZEROD_ASSIGN_OR_RETURN(shaped.template_kwargs, row.ReadList("chat_template_kwargs"));
  if (!shaped.template_kwargs.is_null() && !shaped.template_kwargs.is_object()) {
    return BadData("chat_template_kwargs must be an object");
  }
  ZEROD_RETURN_IF_ERROR(ReadOtherKeys(row, *shape, shaped));
  return shaped;
}

absl::StatusOr<ShapedRow> Read(std::string_view text, int64_t& line, const DataRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const RowJson json, ParseRowJson(text, line));
  if (!json.is_object()) {
    return BadData("a JSON ", json.type_name(),
                   R"( is not a row. Write an object, like {"text": "..."})");
  }
  absl::StatusOr<ShapedRow> row = ReadObject(json, request);
  if (row.ok() || !IsWholeTable(json)) return row;
  return BadData(row.status().message(),
                 ". This looks like a whole table, as pandas writes one by columns. ",
                 kWriteRecords);
}

}  // namespace

absl::StatusOr<ShapedRow> ShapeRow(const Record& record, const std::filesystem::path& file,
                                   const DataRequest& request) {
  RowPlace place = record.place;
  absl::StatusOr<ShapedRow> row = Read(record.json, place.line, request);
  if (!row.ok()) return BadData(place.In(file), ": ", row.status().message());
  return row;
}

bool HasAShape(const Record& record, const ColumnNames& columns) {
  int64_t line = 0;
  const absl::StatusOr<RowJson> json = ParseRowJson(record.json, line);
  if (!json.ok() || !json->is_object()) return false;
  // With the flags, FindShape() would give their shape to any object.
  const auto is_in_row = [&json](const auto& flag) { return json->contains(flag.second); };
  return Columns(*json, ColumnNames()).FindShape().has_value() ||
         std::ranges::any_of(columns, is_in_row);
}

std::vector<std::string> KnownColumns(const ColumnNames& columns) {
  std::vector<std::string> known;
  for (const auto& [part, name] : columns) known.push_back(name);
  for (const Part& part : kParts) {
    known.emplace_back(part.name);
    for (const std::string_view alias : part.aliases) {
      if (!alias.empty()) known.emplace_back(alias);
    }
  }
  return known;
}

std::vector<std::string> ColumnsToRead(const ColumnNames& columns) {
  std::vector<std::string> all = KnownColumns(columns);
  all.insert(all.end(), kLossFlags.begin(), kLossFlags.end());
  all.insert(all.end(), kRejectedKeys.begin(), kRejectedKeys.end());
  all.insert(all.end(), kVerdictKeys.begin(), kVerdictKeys.end());
  return all;
}

absl::Status CheckColumnNames(const ColumnNames& columns) {
  const Part* first = nullptr;
  for (const auto& [name, column] : columns) {
    const Part& part = PartNamed(name);
    if (!part.shape) continue;
    if (first == nullptr) first = &part;
    if (first->shape != part.shape) {
      return BadData("--", first->name, "-column and --", name,
                     "-column belong to different kinds of row. A prompt goes with a completion, "
                     "and an instruction with an input and an output");
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod
