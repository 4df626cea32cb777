#include "data/rows/row_shapes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/tokenizer/unicode.h"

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
                           {"messages", Shape::kChat, {"conversations", "conversation"}},
                           {"tools"},
                           {"system", std::nullopt, {"system_prompt"}},
                           {"prompt", Shape::kCompletion},
                           {"completion", Shape::kCompletion, {"response"}},
                           {"instruction", Shape::kInstruction},
                           {"input", Shape::kInstruction, {"context"}},
                           {"output", Shape::kInstruction, {"response"}},
                           {"history"},
                           {"text", Shape::kText}};

const Part& PartNamed(std::string_view name) {
  return *std::ranges::find(kParts, name, &Part::name);
}

// For a message. It ends between two characters.
std::string Shortened(std::string_view key) {
  constexpr size_t kLongestKey = 60;
  return std::string(key.substr(0, ValidUtf8Length(key.substr(0, kLongestKey))));
}

// A row's values by part, and which of its keys were read.
class Columns {
 public:
  Columns(const RowJson& row, const ColumnNames& names)
      : row_(row.get_ref<const RowJson::object_t&>()), names_(names) {}

  std::optional<Shape> FindShape() const {
    for (const auto& [part, name] : names_) {
      if (PartNamed(part).shape) return PartNamed(part).shape;
    }
    if (IsSet("input_ids")) return Shape::kIds;
    if (IsSet("messages")) return Shape::kChat;
    if (IsSet("instruction") && Find("output") != nullptr) return Shape::kInstruction;
    if (IsSet("prompt") && Find("completion") != nullptr) return Shape::kCompletion;
    if (IsSet("input") && Find("output") != nullptr) return Shape::kInstruction;
    if (Find("text") != nullptr) return Shape::kText;
    // For an error that says what is missing.
    if (IsSet("completion")) return Shape::kCompletion;
    if (IsSet("output")) return Shape::kInstruction;
    return std::nullopt;
  }

  bool IsSet(std::string_view part) const {
    const Entry* entry = Find(part);
    return entry != nullptr && !entry->second.is_null();
  }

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

  std::vector<std::string> Unused() const {
    std::vector<std::string> keys;
    for (const Entry& entry : row_) {
      // A table of several shapes has null in the columns of the others.
      const bool is_filler =
          entry.second.is_null() &&
          std::ranges::find(kParts, entry.first, &Part::name) != std::end(kParts);
      if (!read_.contains(&entry) && !is_filler) keys.push_back(Shortened(entry.first));
    }
    return keys;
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
  using Entry = RowJson::object_t::value_type;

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

absl::StatusOr<IdRow> ReadIds(Columns& row, int64_t vocab) {
  ZEROD_ASSIGN_OR_RETURN(const RowJson ids, row.ReadList("input_ids"));
  ZEROD_ASSIGN_OR_RETURN(const RowJson labels, row.ReadList("labels"));
  ZEROD_ASSIGN_OR_RETURN(const RowJson mask, row.ReadList("attention_mask"));
  return ReadIdRow(ids, labels, mask, vocab);
}

// The messages of `answers`, after those of `context` if that is not empty.
absl::StatusOr<ChatRow> ReadChat(Columns& row, std::string_view context, std::string_view answers) {
  ChatRow chat;
  if (!context.empty()) {
    ZEROD_RETURN_IF_ERROR(AddMessages(row.NameOf(context), row.Read(context), false, chat));
  }
  ZEROD_RETURN_IF_ERROR(AddMessages(row.NameOf(answers), row.Read(answers), true, chat));
  if (!chat.messages.empty() && chat.messages[0]["role"] != "system") {
    ZEROD_ASSIGN_OR_RETURN(std::string system, row.ReadText("system"));
    if (!system.empty()) {
      chat.messages.insert(chat.messages.begin(),
                           RowJson{{"role", "system"}, {"content", std::move(system)}});
    }
  }
  ZEROD_ASSIGN_OR_RETURN(chat.tools, row.ReadList("tools"));
  if (!chat.tools.is_null() && !chat.tools.is_array()) return BadData("tools must be a list");
  if (chat.tools.empty()) chat.tools = nullptr;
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

absl::Status ReadContent(Columns& row, Shape shape, int64_t vocab, ShapedRow& shaped) {
  if (shape == Shape::kIds) {
    ZEROD_ASSIGN_OR_RETURN(shaped.content, ReadIds(row, vocab));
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

absl::StatusOr<ShapedRow> Read(std::string_view text, int64_t& line, const ColumnNames& names,
                               int64_t vocab) {
  ZEROD_ASSIGN_OR_RETURN(const RowJson json, ParseRowJson(text, line));
  if (!json.is_object()) {
    return BadData("a JSON ", json.type_name(),
                   R"( is not a row. Write an object, like {"text": "..."})");
  }
  Columns row(json, names);
  const std::optional<Shape> shape = row.FindShape();
  if (!shape) {
    return BadData(
        "the row's keys (", row.Keys(),
        ") are not text; prompt and completion; instruction and output; messages; "
        "conversations; or input_ids. Name its columns, as with --text-column NAME or "
        "--instruction-column NAME --output-column NAME. A table must begin with its header");
  }
  for (const auto& [part, name] : names) ZEROD_RETURN_IF_ERROR(row.Require(part));
  ShapedRow shaped;
  ZEROD_RETURN_IF_ERROR(ReadContent(row, *shape, vocab, shaped));
  shaped.unused_keys = row.Unused();
  return shaped;
}

}  // namespace

absl::StatusOr<ShapedRow> ShapeRow(const Record& record, const std::filesystem::path& file,
                                   const ColumnNames& columns, int64_t vocab) {
  RowPlace place = record.place;
  absl::StatusOr<ShapedRow> row = Read(record.json, place.line, columns, vocab);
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
