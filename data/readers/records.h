// Readers that split a file into rows. Each gives a row as JSON text, for any thread to parse.

#ifndef ZEROD_DATA_READERS_RECORDS_H_
#define ZEROD_DATA_READERS_RECORDS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "data/readers/text_reader.h"

namespace zerod {

// Both count from 1, and are 0 where they would not help to find a row.
struct RowPlace {
  int64_t line = 0;
  int64_t row = 0;

  // "a.jsonl:3", "a.parquet, row 7".
  std::string In(const std::filesystem::path& file) const {
    return absl::StrCat(file.native(), line > 0 ? absl::StrCat(":", line) : "",
                        row > 0 ? absl::StrCat(", row ", row) : "");
  }
};

struct Record {
  RowPlace place;
  std::string json;
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;

  // Returns false at the end. A bad file is InvalidArgument, with the place.
  virtual absl::StatusOr<bool> Next(Record& record) = 0;
  // About how many of the file's bytes lie behind it.
  virtual int64_t position() const = 0;
};

// JSON Lines, an array of rows, or indented rows one after another.
std::unique_ptr<RecordReader> ReadJsonRecords(TextReader text);

// A table with a header, which shows what separates the fields. If it has one column, `delimiter`
// does.
std::unique_ptr<RecordReader> ReadCsvRecords(TextReader text, char delimiter);

// Columns other than `wanted`, in any case, are not read and come as null.
absl::StatusOr<std::unique_ptr<RecordReader>> ReadParquetRecords(
    const std::filesystem::path& file, const std::vector<std::string>& wanted);

}  // namespace zerod

#endif  // ZEROD_DATA_READERS_RECORDS_H_
