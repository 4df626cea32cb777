// What a row's columns mean.

#ifndef ZEROD_DATA_ROWS_ROW_SHAPES_H_
#define ZEROD_DATA_ROWS_ROW_SHAPES_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"
#include "data/readers/records.h"
#include "data/rows/chat_rows.h"
#include "data/rows/id_rows.h"

namespace zerod {

struct TextRow {
  std::string text;
};

struct CompletionRow {
  std::string prompt;
  std::string completion;
};

// Alpaca's. It becomes a chat if the model has a template.
struct InstructionRow {
  struct Turn {
    std::string instruction;
    std::string input;
    std::string output;
  };
  std::string system;
  std::vector<Turn> turns;  // The history, and then the row's own.
};

struct ShapedRow {
  std::variant<TextRow, CompletionRow, InstructionRow, ChatRow, IdRow> content;
  RowJson template_kwargs;  // An object, or null.
  bool trained = true;      // No flag of the row says otherwise.
  std::vector<std::string> unused_keys;
};

// An error begins with the record's place in `file`.
absl::StatusOr<ShapedRow> ShapeRow(const Record& record, const std::filesystem::path& file,
                                   const DataRequest& request);

// Whether `record` has the columns of some shape, whatever is in them.
bool HasAShape(const Record& record, const ColumnNames& columns);

// The columns that make up the shapes.
std::vector<std::string> KnownColumns(const ColumnNames& columns);
// Those, and all others whose values matter.
std::vector<std::string> ColumnsToRead(const ColumnNames& columns);

// Refuses names for parts that no row has together.
absl::Status CheckColumnNames(const ColumnNames& columns);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_ROW_SHAPES_H_
