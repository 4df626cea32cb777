// Parses the JSON of one row.

#ifndef ZEROD_DATA_ROWS_ROW_JSON_H_
#define ZEROD_DATA_ROWS_ROW_JSON_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/status/statusor.h"

namespace zerod {

// Keys keep their order, since a chat template may print them.
using RowJson = nlohmann::ordered_json;

// Parses within the limits of bad_data.h, and takes Python's NaN as null. On an error, adds to
// `line` the line breaks before it. In a row with input_ids, a very long list of numbers stays a
// string of JSON, since its items would take 16 bytes each.
absl::StatusOr<RowJson> ParseRowJson(std::string_view text, int64_t& line);

// Null, or an empty string, list or object: what tables have for no value.
bool HoldsNothing(const RowJson& value);

// The advice for JSON that holds a whole table as one value.
inline constexpr std::string_view kWriteRecords =
    R"(Write one row a line, as with to_json(orient="records", lines=True))";

// Tables hold lists and objects as strings of JSON. Parses `value` if it is such a string.
absl::Status Unquote(std::string_view name, RowJson& value);
// Its error.
absl::Status NotJson(std::string_view name);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_ROW_JSON_H_
