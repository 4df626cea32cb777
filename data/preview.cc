#include "data/preview.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "data/data_sources.h"
#include "data/read_rows.h"
#include "data/tokenizer/unicode.h"

namespace zerod {
namespace {

constexpr int64_t kPreviewBytes = int64_t{1} << 20;

// With an escape for each control code, and for each byte of a character that was cut in two.
std::string Printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t valid = ValidUtf8Length(bytes);
    const size_t length = std::min(valid + 1, bytes.size());
    for (size_t i = 0; i < length; ++i) {
      const auto byte = static_cast<unsigned char>(bytes[i]);
      if (i == valid || (byte < ' ' && byte != '\n' && byte != '\t')) {
        absl::StrAppendFormat(&text, "\\x%02x", byte);
      } else {
        text += bytes[i];
      }
    }
    bytes.remove_prefix(length);
  }
  return text;
}

std::string Mark(const Example& example, const absl::StatusOr<Tokenizer>& tokenizer) {
  const auto is_target = [&](size_t i) { return i > 0 && example.labels[i] != kNoTarget; };
  std::string text;
  for (size_t begin = 0, end = 0; begin < example.ids.size(); begin = end) {
    while (end < example.ids.size() && is_target(end) == is_target(begin)) ++end;
    const std::span<const int32_t> run = std::span(example.ids).subspan(begin, end - begin);
    absl::StrAppend(&text, tokenizer.ok() || begin == 0 ? "" : " ", is_target(begin) ? "⟦" : "",
                    tokenizer.ok() ? Printable(tokenizer->Decode(run)) : absl::StrJoin(run, " "),
                    is_target(begin) ? "⟧" : "");
  }
  return text;
}

absl::StatusOr<DataPreview> PreviewOne(const DataRequest& request) {
  Warnings warnings;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Source> sources, ChooseSources(request, warnings));
  Example first;
  const RowSink keep_first = [&first](TokenRow row) {
    if (first.ids.empty()) {
      const auto length = row.starts.size() > 1 ? row.starts[1] : std::ssize(row.ids);
      first.ids.assign(row.ids.begin(), row.ids.begin() + length);
      first.labels.assign(row.labels.begin(), row.labels.begin() + length);
    }
    return absl::OkStatus();
  };
  ExampleMaker maker(request);
  ZEROD_ASSIGN_OR_RETURN(ReadTotals totals,
                         ReadRows(request, sources, std::move(warnings), maker,
                                  {.sink = keep_first, .max_bytes = kPreviewBytes}));
  for (int64_t* count :
       {&totals.records, &totals.skipped, &totals.rows, &totals.tokens, &totals.targets}) {
    *count = std::llround(static_cast<double>(*count) / std::max(totals.part, 1e-9));
  }
  return DataPreview{.rows = std::max<int64_t>(totals.rows, 1),
                     .tokens = totals.tokens,
                     .longest_row = std::max<int64_t>(totals.longest_row, 1),
                     .exact = !totals.stopped,
                     .summary = absl::StrCat(totals.stopped ? "about " : "", totals.Describe()),
                     .marked_row = Mark(first, maker.tokenizer()),
                     .warnings = std::move(totals.warnings)};
}

}  // namespace

absl::StatusOr<DataPreview> PreviewData(DataRequest request) {
  ZEROD_ASSIGN_OR_RETURN(DataPreview all, PreviewOne(request));
  for (const std::filesystem::path& data : request.more_data) {
    request.data = data;
    ZEROD_ASSIGN_OR_RETURN(const DataPreview next, PreviewOne(request));
    all.rows += next.rows;
    all.tokens += next.tokens;
    all.longest_row = std::max(all.longest_row, next.longest_row);
    all.exact &= next.exact;
    absl::StrAppend(&all.summary, "; ", next.summary);
    all.warnings.insert(all.warnings.end(), next.warnings.begin(), next.warnings.end());
  }
  return all;
}

}  // namespace zerod
