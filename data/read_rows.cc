#include "data/read_rows.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "data/ordered_pool.h"
#include "data/readers/bad_data.h"
#include "data/readers/text_reader.h"

namespace zerod {
namespace {

// Batches are cut by the data alone, so nothing depends on the number of threads.
constexpr size_t kBatchBytes = size_t{64} << 10;

struct Item {
  const Source* source = nullptr;
  Record record;  // For a text file, its `json` is a piece of the text.
  bool first = false;
  bool last = false;
};

absl::StatusOr<ExampleBatch> Encode(const std::vector<Item>& batch, ExampleMaker& maker) {
  ExampleBatch examples;
  for (const Item& item : batch) {
    const std::filesystem::path& file = item.source->path;
    ZEROD_RETURN_IF_ERROR(
        item.source->format == DataFormat::kText
            ? maker.AddText(item.record.json, item.first, item.last, file, examples)
            : maker.AddRow(item.record, file, examples));
  }
  return examples;
}

class Pipeline {
 public:
  Pipeline(const DataRequest& request, Warnings warnings, ExampleMaker& maker,
           const ReadOptions& options)
      : request_(request),
        maker_(maker),
        options_(options),
        warnings_(std::move(warnings)),
        packer_(request, [this](TokenRow row) { return Emit(row); }),
        pool_(std::max(request.threads, 1)) {}

  absl::StatusOr<ReadTotals> Run(const std::vector<Source>& sources) {
    for (const Source& source : sources) all_bytes_ += source.bytes;
    absl::Status read;
    for (const Source& source : sources) {
      read = source.format == DataFormat::kText ? ReadText(source) : ReadRecords(source);
      if (!read.ok() || totals_.stopped) break;
      earlier_bytes_ += source.bytes;
    }
    // A bad row comes before whatever the reader found after it.
    ZEROD_RETURN_IF_ERROR(failure_);
    Submit();
    while (!pool_.empty()) ZEROD_RETURN_IF_ERROR(Collect());
    ZEROD_RETURN_IF_ERROR(read);
    ZEROD_RETURN_IF_ERROR(packer_.Finish());
    return Conclude();
  }

 private:
  absl::Status ReadRecords(const Source& source) {
    ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<RecordReader> reader,
                           OpenRecords(source, request_.columns));
    while (!totals_.stopped) {
      Item item{.source = &source};
      ZEROD_ASSIGN_OR_RETURN(const bool more, reader->Next(item.record));
      if (!more) break;
      if (!request_.Takes(records_seen_++)) continue;
      ++totals_.records;
      ZEROD_RETURN_IF_ERROR(Add(std::move(item), reader->position()));
    }
    return absl::OkStatus();
  }

  absl::Status ReadText(const Source& source) {
    ZEROD_ASSIGN_OR_RETURN(TextReader text, TextReader::Open(source.path));
    if (text.done() && text.window().empty()) return absl::OkStatus();
    has_text_ = true;
    if (const absl::Status& status = maker_.tokenizer().status(); !status.ok()) {
      return BadData(source.path.native(), " is text, but ", status.message());
    }
    for (bool first = true, last = false; !last && !totals_.stopped; first = false) {
      ZEROD_ASSIGN_OR_RETURN(const size_t length, NextPiece(text));
      last = text.done();
      Item item{&source, {.json = std::string(text.window().substr(0, length))}, first, last};
      text.Skip(length);
      ZEROD_RETURN_IF_ERROR(Add(std::move(item), text.position()));
    }
    return absl::OkStatus();
  }

  // The length of a start of the window that can be tokenized alone: all of it at the file's end.
  absl::StatusOr<size_t> NextPiece(TextReader& text) {
    for (size_t wanted = 2 * kBatchBytes; wanted <= kMaxRowBytes; wanted *= 2) {
      while (!text.done() && text.window().size() < wanted) ZEROD_RETURN_IF_ERROR(text.ReadMore());
      if (text.done()) return text.window().size();
      const absl::StatusOr<size_t> cut = maker_.tokenizer()->FindCut(text.window());
      if (!cut.ok()) return BadData(text.path().native(), ": ", cut.status().message());
      if (*cut > 0) return *cut;
    }
    return BadData(RowPlace{text.line()}.In(text.path()),
                   ": the tokenizer finds no break in the next ", kMaxRowBytes >> 20,
                   " MiB. Split the file");
  }

  // `position` is in the item's file.
  absl::Status Add(Item item, int64_t position) {
    batch_bytes_ += item.record.json.size() + sizeof(item);
    text_bytes_ += std::ssize(item.record.json);
    batch_.push_back(std::move(item));
    totals_.part = static_cast<double>(earlier_bytes_ + position) /
                   static_cast<double>(std::max<int64_t>(all_bytes_, 1));
    totals_.stopped = text_bytes_ >= options_.max_bytes;
    if (batch_bytes_ < kBatchBytes) return absl::OkStatus();
    Submit();
    if (options_.on_progress) options_.on_progress(totals_.part);
    if (pool_.full()) failure_ = Collect();
    return failure_;
  }

  void Submit() {
    pool_.Add([this, batch = std::exchange(batch_, {})] { return Encode(batch, maker_); });
    batch_bytes_ = 0;
  }

  absl::Status Collect() {
    ZEROD_ASSIGN_OR_RETURN(ExampleBatch examples, pool_.Take());
    warnings_.Append(examples.warnings);
    totals_.skipped += examples.skipped_rows;
    totals_.end_tokens.merge(examples.end_tokens);
    for (Example& example : examples.list) ZEROD_RETURN_IF_ERROR(packer_.Add(std::move(example)));
    return absl::OkStatus();
  }

  absl::Status Emit(TokenRow row) {
    totals_.rows += 1;
    totals_.tokens += std::ssize(row.ids);
    totals_.targets +=
        std::ssize(row.ids) - 1 - std::ranges::count(row.labels.subspan(1), kNoTarget);
    totals_.longest_row = std::max(totals_.longest_row, std::ssize(row.ids));
    totals_.packed |= row.starts.size() > 1;
    return options_.sink(row);
  }

  absl::StatusOr<ReadTotals> Conclude() {
    const std::string& data = request_.data.native();
    if (has_text_ && totals_.records > 0) {
      warnings_.Add("holds both text files and rows, and both are used", data);
    }
    if (has_text_ && totals_.records == 0 && !request_.columns.empty()) {
      return BadData("--", request_.columns.begin()->first, "-column names a column, but ", data,
                     " is plain text. If it holds rows, give their --data-format");
    }
    if (!totals_.stopped) totals_.part = 1;
    totals_.warnings = warnings_.Lines(totals_.records);
    for (std::string& note : maker_.ListFallbacks()) totals_.warnings.push_back(std::move(note));
    // Other data may have something to evaluate on.
    if (totals_.targets > 0 || totals_.stopped || request_.reads_fraction) return totals_;
    std::string message = data;
    if (request_.eval_fraction > 0) message += ", without its --eval-fraction,";
    if (totals_.rows > 0) {
      message +=
          " has nothing to predict: a row needs a label other than -100 after its first token";
    } else {
      message += totals_.records > 0 ? " has no row with a target" : " holds no text and no rows";
    }
    for (const std::string& warning : totals_.warnings) absl::StrAppend(&message, "; ", warning);
    return BadData(message);
  }

  const DataRequest& request_;
  ExampleMaker& maker_;
  const ReadOptions& options_;
  Warnings warnings_;
  RowPacker packer_;
  ReadTotals totals_;
  bool has_text_ = false;
  int64_t records_seen_ = 0;
  int64_t all_bytes_ = 0;
  int64_t earlier_bytes_ = 0;  // Of the files that are done.
  int64_t text_bytes_ = 0;
  std::vector<Item> batch_;
  size_t batch_bytes_ = 0;
  absl::Status failure_;  // Of a batch, or of the sink.
  OrderedPool<absl::StatusOr<ExampleBatch>> pool_;
};

}  // namespace

std::string ReadTotals::Describe() const {
  const double share =
      static_cast<double>(targets) / static_cast<double>(std::max<int64_t>(tokens, 1));
  return absl::StrFormat(
      "%s%s of up to %s: %s, %.0f%% of them targets",
      records > skipped
          ? Counted(records - skipped, "example") + (packed ? " packed into " : " in ")
          : "",
      Counted(rows, "row"), Counted(longest_row, "token"), Counted(tokens, "token"), 100 * share);
}

absl::StatusOr<ReadTotals> ReadRows(const DataRequest& request, const std::vector<Source>& sources,
                                    Warnings warnings, ExampleMaker& maker,
                                    const ReadOptions& options) {
  if (request.text_row_tokens < 2 || request.example_row_tokens < 2) {
    return BadData("a row needs at least 2 tokens. Raise --seq-len");
  }
  return Pipeline(request, std::move(warnings), maker, options).Run(sources);
}

}  // namespace zerod
