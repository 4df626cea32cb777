// zerod-parquet FILE COLUMN...
//
// Prints the number of rows in a Parquet or Arrow file, and then each row as a line of JSON, with
// null for the columns that were not named. A failure is a last line that begins with "!".
//
// It is a program of its own because Arrow loads over a hundred libraries, cloud clients among
// them. No other program should pay for that, or end when a damaged file crashes the decoder.

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "data/readers/bad_data.h"
#include "data/readers/json_string.h"
#include "host/version.h"

namespace zerod {
namespace {

constexpr int64_t kBatchRows = 128;
constexpr int64_t kBufferBytes = int64_t{1} << 20;

template <typename T>
T ValueOrThrow(arrow::Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().message());
  return std::move(result).ValueUnsafe();
}

template <typename T>
const T& As(const arrow::Array& array) {
  return static_cast<const T&>(array);
}

void AppendValue(const arrow::Array& array, int64_t index, std::string& out);

void AppendKey(std::string_view key, std::string& out) {
  if (out.back() != '{') out += ',';
  AppendJsonString(key, out);
  out += ':';
}

template <typename List>
void AppendList(const List& list, int64_t index, std::string& out) {
  out += '[';
  for (int64_t i = 0; i < list.value_length(index); ++i) {
    if (i > 0) out += ',';
    AppendValue(*list.values(), list.value_offset(index) + i, out);
  }
  out += ']';
}

// A struct has every key that any of the rows had, so null stands for a key that this one lacked.
void AppendStruct(const arrow::StructArray& array, int64_t index, std::string& out) {
  out += '{';
  for (int i = 0; i < array.num_fields(); ++i) {
    if (array.field(i)->IsNull(index)) continue;
    AppendKey(array.type()->field(i)->name(), out);
    AppendValue(*array.field(i), index, out);
  }
  out += '}';
}

void AppendMap(const arrow::MapArray& map, int64_t index, std::string& out) {
  out += '{';
  for (int64_t i = map.value_offset(index); i < map.value_offset(index + 1); ++i) {
    AppendKey(ValueOrThrow(map.keys()->GetScalar(i))->ToString(), out);
    AppendValue(*map.items(), i, out);
  }
  out += '}';
}

// Arrow's JSON type holds the text of any value. Its line breaks are only spacing.
void AppendExtension(const arrow::ExtensionArray& array, int64_t index, std::string& out) {
  if (array.extension_type()->extension_name() != "arrow.json") {
    return AppendValue(*array.storage(), index, out);
  }
  const auto text = ValueOrThrow(array.storage()->GetScalar(index));
  out +=
      absl::StrReplaceAll(static_cast<const arrow::BaseBinaryScalar&>(*text).view(), {{"\n", " "}});
}

void AppendOther(const arrow::Array& array, int64_t index, std::string& out) {
  const std::string text = ValueOrThrow(array.GetScalar(index))->ToString();
  if (!arrow::is_numeric(array.type_id()) && array.type_id() != arrow::Type::BOOL) {
    AppendJsonString(text, out);
  } else {
    out += text == "nan" || text.ends_with("inf") ? "null" : text;
  }
}

void AppendValue(const arrow::Array& array, int64_t index, std::string& out) {
  using arrow::Type;
  if (out.size() > kMaxRowBytes) throw std::runtime_error(RowTooLarge());
  if (array.IsNull(index)) {
    out += "null";
    return;
  }
  switch (array.type_id()) {
    case Type::STRING:
    case Type::BINARY:
      return AppendJsonString(As<arrow::BinaryArray>(array).GetView(index), out);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:
      return AppendJsonString(As<arrow::LargeBinaryArray>(array).GetView(index), out);
    case Type::INT8:
      return absl::StrAppend(&out, int{As<arrow::Int8Array>(array).Value(index)});
    case Type::INT32:
      return absl::StrAppend(&out, As<arrow::Int32Array>(array).Value(index));
    case Type::INT64:
      return absl::StrAppend(&out, As<arrow::Int64Array>(array).Value(index));
    case Type::LIST:
      return AppendList(As<arrow::ListArray>(array), index, out);
    case Type::LARGE_LIST:
      return AppendList(As<arrow::LargeListArray>(array), index, out);
    case Type::FIXED_SIZE_LIST:
      return AppendList(As<arrow::FixedSizeListArray>(array), index, out);
    case Type::STRUCT:
      return AppendStruct(As<arrow::StructArray>(array), index, out);
    case Type::MAP:
      return AppendMap(As<arrow::MapArray>(array), index, out);
    case Type::DICTIONARY: {
      const auto& coded = As<arrow::DictionaryArray>(array);
      return AppendValue(*coded.dictionary(), coded.GetValueIndex(index), out);
    }
    case Type::EXTENSION:
      return AppendExtension(As<arrow::ExtensionArray>(array), index, out);
    default:
      return AppendOther(array, index, out);
  }
}

std::unique_ptr<parquet::arrow::FileReader> OpenLocalFile(const std::string& path) {
  // A page at a time. By default Arrow holds whole row groups.
  parquet::ReaderProperties file_properties;
  file_properties.enable_buffered_stream();
  file_properties.set_buffer_size(kBufferBytes);
  file_properties.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties properties(/*use_threads=*/false);
  properties.set_pre_buffer(false);
  properties.set_arrow_extensions_enabled(true);
  properties.set_batch_size(kBatchRows);
  // ReadableFile takes a path, never a URI.
  auto file = parquet::ParquetFileReader::Open(ValueOrThrow(arrow::io::ReadableFile::Open(path)),
                                               file_properties);
  return ValueOrThrow(
      parquet::arrow::FileReader::Make(arrow::system_memory_pool(), std::move(file), properties));
}

bool IsWanted(const std::string& column, std::span<char*> wanted) {
  return std::ranges::any_of(wanted,
                             [&](char* one) { return absl::EqualsIgnoreCase(one, column); });
}

// Each line begins with `start`.
void PrintBatch(const arrow::RecordBatch& batch, std::span<char*> wanted,
                const std::string& start) {
  const std::vector<std::shared_ptr<arrow::Array>>& columns = batch.columns();
  std::string line;
  for (int64_t row = 0; row < batch.num_rows(); ++row) {
    line = start;
    for (int i = 0; i < batch.num_columns(); ++i) {
      AppendKey(batch.column_name(i), line);
      if (IsWanted(batch.column_name(i), wanted)) {
        AppendValue(*columns[i], row, line);
      } else {
        line += "null";
      }
    }
    if (line.size() > kMaxRowBytes) throw std::runtime_error(RowTooLarge());
    std::cout << line << "}\n";
  }
}

void PrintParquet(const std::string& path, std::span<char*> wanted) {
  const std::unique_ptr<parquet::arrow::FileReader> reader = OpenLocalFile(path);
  const std::shared_ptr<parquet::FileMetaData> metadata = reader->parquet_reader()->metadata();
  const parquet::SchemaDescriptor& schema = *metadata->schema();
  std::vector<int> leaves;
  std::string unread = "{";
  for (int i = 0; i < schema.num_columns(); ++i) {
    const std::string& name = schema.GetColumnRoot(i)->name();
    if (IsWanted(name, wanted)) {
      leaves.push_back(i);
    } else if (i == 0 || schema.GetColumnRoot(i) != schema.GetColumnRoot(i - 1)) {
      AppendKey(name, unread);
      unread += "null";
    }
  }

  std::cout << metadata->num_rows() << '\n';
  for (int group = 0; group < metadata->num_row_groups(); ++group) {
    const auto batches = ValueOrThrow(reader->GetRecordBatchReader({group}, leaves));
    while (const auto batch = ValueOrThrow(batches->Next())) PrintBatch(*batch, wanted, unread);
  }
}

// Arrow has a file format with an index, and a stream, which is what `datasets` saves.
void ReadArrow(const std::string& path, bool has_index,
               const std::function<void(const arrow::RecordBatch&)>& take) {
  const auto file = ValueOrThrow(arrow::io::ReadableFile::Open(path));
  if (has_index) {
    const auto reader = ValueOrThrow(arrow::ipc::RecordBatchFileReader::Open(file));
    for (int i = 0; i < reader->num_record_batches(); ++i)
      take(*ValueOrThrow(reader->ReadRecordBatch(i)));
    return;
  }
  const auto batches = ValueOrThrow(arrow::ipc::RecordBatchStreamReader::Open(file));
  while (const auto batch = ValueOrThrow(batches->Next())) take(*batch);
}

void PrintRows(const std::string& path, std::span<char*> wanted) {
  const std::string signature =
      ValueOrThrow(ValueOrThrow(arrow::io::ReadableFile::Open(path))->Read(4))->ToString();
  if (signature != "ARRO" && signature != "\xff\xff\xff\xff") return PrintParquet(path, wanted);
  const bool has_index = signature == "ARRO";
  int64_t rows = 0;
  ReadArrow(path, has_index,
            [&rows](const arrow::RecordBatch& batch) { rows += batch.num_rows(); });
  std::cout << rows << '\n';
  ReadArrow(path, has_index, [wanted](const arrow::RecordBatch& batch) {
    // Nothing else checks the offsets in it.
    if (const arrow::Status valid = batch.ValidateFull(); !valid.ok()) {
      throw std::runtime_error(valid.message());
    }
    PrintBatch(batch, wanted, "{");
  });
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  if (zerod::PrintVersionIfAsked("zerod-parquet", argc, argv)) return 0;
  std::ios::sync_with_stdio(false);
  try {
    if (argc < 2) throw std::runtime_error("usage: zerod-parquet FILE COLUMN...");
    zerod::PrintRows(argv[1], {argv + 2, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cout << '!' << absl::StrReplaceAll(error.what(), {{"\n", " "}}) << '\n';
    return 1;
  }
}
