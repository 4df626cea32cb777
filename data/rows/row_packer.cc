#include "data/rows/row_packer.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>

#include "core/status_macros.h"

namespace zerod {
namespace {

// Examples are packed a window at a time. A window leaves about one row part empty.
constexpr int64_t kWindowTokens = int64_t{1} << 18;
constexpr int64_t kWindowRows = 64;

// Best fit, longest first. Returns each row's examples in their order, and the rows in that of
// their first examples.
std::vector<std::vector<size_t>> Assign(const std::vector<Example>& examples, size_t row_tokens) {
  std::vector<size_t> order(examples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return examples[i].ids.size(); });

  std::vector<std::vector<size_t>> rows;
  std::set<std::pair<size_t, size_t>> open;  // The space left, and the row.
  for (const size_t example : order) {
    const size_t length = examples[example].ids.size();
    auto fit = open.lower_bound({length, 0});
    if (fit == open.end()) {
      fit = open.emplace(row_tokens, rows.size()).first;
      rows.emplace_back();
    }
    const auto [space, row] = open.extract(fit).value();
    rows[row].push_back(example);
    open.emplace(space - length, row);
  }
  for (std::vector<size_t>& row : rows) std::ranges::sort(row);
  std::ranges::sort(rows, {}, [](const std::vector<size_t>& row) { return row[0]; });
  return rows;
}

}  // namespace

absl::Status RowPacker::Add(Example example) {
  if (example.kind == Example::Kind::kRunningText) return AddRunningText(example.ids);
  if (example.kind == Example::Kind::kWholeRow || !request_.pack) {
    return sink_({example.ids, example.labels});
  }
  waiting_tokens_ += std::ssize(example.ids);
  waiting_.push_back(std::move(example));
  const int64_t window = std::max(kWindowTokens, kWindowRows * request_.example_row_tokens);
  return waiting_tokens_ >= window ? PackWaiting() : absl::OkStatus();
}

absl::Status RowPacker::Finish() {
  ZEROD_RETURN_IF_ERROR(PackWaiting());
  return EndTextRow();
}

absl::Status RowPacker::AddRunningText(const std::vector<int32_t>& ids) {
  const size_t length = request_.text_row_tokens;
  for (std::span<const int32_t> rest = ids; !rest.empty();) {
    const std::span<const int32_t> part =
        rest.first(std::min(rest.size(), length - text_row_.size()));
    text_row_.insert(text_row_.end(), part.begin(), part.end());
    rest = rest.subspan(part.size());
    if (text_row_.size() == length) ZEROD_RETURN_IF_ERROR(EndTextRow());
  }
  return absl::OkStatus();
}

absl::Status RowPacker::EndTextRow() {
  // A last row of one token would have nothing to predict.
  if (text_row_.size() > 1 && request_.Takes(text_rows_++)) {
    ZEROD_RETURN_IF_ERROR(sink_({text_row_, text_row_}));
  }
  text_row_.clear();
  return absl::OkStatus();
}

absl::Status RowPacker::PackWaiting() {
  for (const std::vector<size_t>& row : Assign(waiting_, request_.example_row_tokens)) {
    std::vector<int32_t> ids;
    std::vector<int32_t> labels;
    std::vector<int32_t> starts;
    for (const size_t index : row) {
      const Example& example = waiting_[index];
      starts.push_back(static_cast<int32_t>(ids.size()));
      ids.insert(ids.end(), example.ids.begin(), example.ids.end());
      labels.insert(labels.end(), example.labels.begin(), example.labels.end());
      if (row.size() > 1) labels[starts.back()] = kNoTarget;
    }
    ZEROD_RETURN_IF_ERROR(sink_({ids, labels, starts}));
  }
  waiting_.clear();
  waiting_tokens_ = 0;
  return absl::OkStatus();
}

}  // namespace zerod
