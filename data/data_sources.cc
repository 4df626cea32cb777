#include "data/data_sources.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "data/data_files.h"
#include "data/readers/bad_data.h"
#include "data/readers/text_reader.h"
#include "data/rows/row_shapes.h"
#include "data/splits.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

struct Candidate {
  Source source;
  std::string_view binary_kind;  // Empty if it can be read.
  bool has_rows = false;         // Surely: other JSON and tables may be part of a tree of text.
  std::string card;              // Its start, if it is the README of a Hugging Face dataset.
  bool is_about_data = false;    // Such as a README or a licence, if there is a dataset.
  bool is_lone_object = false;   // JSON that is no row, such as statistics.
  Split split;

  bool IsData() const { return binary_kind.empty() && !is_about_data; }
  // It may be the data, though it cannot be read.
  bool IsPacked() const {
    return absl::StrContains(binary_kind, "Arrow") || absl::StrContains(binary_kind, "archive");
  }
};

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// In lower case, and without the extension of an archive.
fs::path PlainName(const fs::path& path) {
  const fs::path name = absl::AsciiStrToLower(path.filename().native());
  return IsOneOf(name.extension().native(), {".gz", ".gzip", ".zst", ".zstd"}) ? name.stem() : name;
}

// Whether its first line is an object with one of `keys`.
bool BeginsLikeRows(std::string_view text, const std::vector<std::string>& keys) {
  text = absl::StripLeadingAsciiWhitespace(text);
  const std::string_view line = text.substr(0, text.find('\n'));
  return line.starts_with('{') && std::ranges::any_of(keys, [line](const std::string& key) {
           return absl::StrContains(line, absl::StrCat("\"", key, "\""));
         });
}

bool BeginsLikeDatasetCard(std::string_view text) {
  if (!text.starts_with("---\n")) return false;
  const std::string_view header = text.substr(0, text.find("\n---"));
  return std::ranges::any_of(std::array{"\ndataset_info:", "\nconfigs:", "\ntask_categories:",
                                        "\nsize_categories:", "\npretty_name:", "\nlicense:"},
                             [header](const char* key) { return absl::StrContains(header, key); });
}

bool IsDatasetMetadata(const fs::path& name) {
  // `datasets` leaves the results of map() and shuffle() beside a dataset that it has loaded.
  return (name.native().starts_with("cache-") && name.extension() == ".arrow") ||
         IsOneOf(name.native(),
                 {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"});
}

// The --data-format for a text that begins with the header of a table of rows; or else empty.
std::string_view TableFormatOf(std::string_view text, const ColumnNames& columns) {
  constexpr size_t kLongestHeader = 1024;
  const size_t end = text.find('\n');
  if (end > kLongestHeader) return "";
  const std::string_view header = text.substr(0, end);
  RowJson row;
  for (const std::string_view name : absl::StrSplit(header, absl::ByAnyChar("\t,;|"))) {
    row[absl::StrReplaceAll(absl::StripAsciiWhitespace(name), {{"\"", ""}})] = "";
  }
  if (row.size() < 2 || !HasAShape({.json = row.dump()}, columns)) return "";
  return absl::StrContains(header, '\t') ? "tsv" : "csv";
}

DataFormat FormatOf(const fs::path& name, std::string_view start, const ColumnNames& columns) {
  const std::string extension = name.extension();
  if (IsOneOf(extension, {".jsonl", ".ndjson", ".jsonlines", ".json"})) return DataFormat::kJson;
  if (IsOneOf(extension, {".parquet", ".pq"})) return DataFormat::kParquet;
  if (BeginsLikeRows(start, {"input_ids"})) return DataFormat::kJson;
  if (extension == ".csv") return DataFormat::kCsv;
  if (IsOneOf(extension, {".tsv", ".tab"})) return DataFormat::kTsv;
  const bool named_as_text = IsOneOf(extension, {".txt", ".md"});
  return !named_as_text && BeginsLikeRows(start, KnownColumns(columns)) ? DataFormat::kJson
                                                                        : DataFormat::kText;
}

void LookAtFirstRows(const ColumnNames& columns, Candidate& file) {
  const absl::StatusOr<std::unique_ptr<RecordReader>> reader = OpenRecords(file.source, columns);
  Record record;
  if (!reader.ok() || !(*reader)->Next(record).value_or(false)) return;
  file.has_rows = HasAShape(record, columns);
  file.is_lone_object = !file.has_rows && file.source.format == DataFormat::kJson &&
                        !(*reader)->Next(record).value_or(true);
}

absl::StatusOr<Candidate> Examine(const fs::path& path, const DataRequest& request,
                                  Warnings& warnings) {
  const absl::StatusOr<TextReader> text = TextReader::Open(path);
  if (!text.ok()) return BadData(text.status().message());
  std::error_code ignored;
  Candidate file{
      .source = {path, request.format, static_cast<int64_t>(fs::file_size(path, ignored))},
      .binary_kind = text->binary_kind()};
  const fs::path name = PlainName(path);
  DataFormat& format = file.source.format;
  // Other binary files begin as Arrow's stream does.
  const bool is_arrow =
      file.binary_kind == kArrowKind &&
      IsOneOf(name.extension().native(), {".arrow", ".arrows", ".feather", ".ipc"});
  if ((is_arrow || file.binary_kind == kParquetKind) && format != DataFormat::kText) {
    file.binary_kind = "";
    format = DataFormat::kParquet;
  } else if (format == DataFormat::kAuto) {
    format = FormatOf(name, text->window(), request.columns);
    if (format == DataFormat::kText) {
      const std::string_view likely = BeginsLikeRows(text->window(), KnownColumns(request.columns))
                                          ? "json"
                                          : TableFormatOf(text->window(), request.columns);
      if (!likely.empty()) {
        warnings.Add(
            absl::StrCat("read as plain text, by its name. For rows, use --data-format ", likely),
            path.native());
      }
    }
  }
  if (name == "readme.md" && BeginsLikeDatasetCard(text->window())) file.card = text->window();
  file.is_about_data =
      IsDatasetMetadata(name) ||
      (IsOneOf(name.stem().native(), {"readme", "license", "licence", "notice", "citation"}) &&
       IsOneOf(name.extension().native(), {"", ".md", ".txt", ".rst", ".cff", ".bib"}));
  if (format != DataFormat::kText && !file.is_about_data) {
    file.has_rows = !IsOneOf(name.extension().native(), {".json", ".csv", ".tsv", ".tab"});
    if (!file.has_rows) LookAtFirstRows(request.columns, file);
    // Flags say that there are rows, so a file that they do not fit is to be an error.
    const bool flagged = request.format != DataFormat::kAuto || !request.columns.empty();
    if (flagged && !file.is_lone_object) file.has_rows = true;
  }
  return file;
}

// A folder or a glob is a dataset, or else a tree of text.
class Chooser {
 public:
  Chooser(std::vector<Candidate> files, Warnings& warnings)
      : files_(std::move(files)), warnings_(warnings) {}

  bool IsDataset() const {
    const auto is_prose = [](const Candidate& file) {
      return file.source.format == DataFormat::kText && file.binary_kind.empty() &&
             !file.is_about_data;
    };
    // With only a README beside them, tables and archives are the data, even if they are unusable.
    const auto may_be_data = [](const Candidate& file) {
      return file.source.format != DataFormat::kText || file.IsPacked();
    };
    return Any([](const Candidate& file) { return file.has_rows || !file.card.empty(); }) ||
           (!Any(is_prose) && Any(may_be_data));
  }

  void KeepTextTree() {
    for (Candidate& file : files_) {
      if (file.source.format == DataFormat::kText || !file.binary_kind.empty()) continue;
      file.source.format = DataFormat::kText;
      warnings_.Add("read as plain text, with its keys and punctuation", file.source.path.native());
    }
  }

  void KeepDataset() {
    const bool has_readme = Any([](const Candidate& file) {
      return file.is_about_data && PlainName(file.source.path).stem() == "readme";
    });
    const bool has_rows = Any([](const Candidate& file) {
      return file.source.format != DataFormat::kText && !file.is_about_data;
    });
    const bool has_card = Any([](const Candidate& file) { return !file.card.empty(); });
    const bool has_known_rows = Any([](const Candidate& file) { return file.has_rows; });
    Drop("it describes the data", [&](const Candidate& file) {
      return file.is_about_data || (file.is_lone_object && has_known_rows);
    });
    Drop("not rows, in a dataset of rows", [&](const Candidate& file) {
      return has_readme && has_rows && file.source.format == DataFormat::kText &&
             file.binary_kind.empty();
    });
    Drop("a dataset's script",
         [&](const Candidate& file) { return has_card && file.source.path.extension() == ".py"; });
  }

  void FindSplits(const fs::path& folder) {
    const auto relative = [&folder](const Candidate& file) {
      return file.source.path == folder ? folder.filename()
                                        : file.source.path.lexically_proximate(folder);
    };
    const auto readme = std::ranges::find_if(files_, [&](const Candidate& file) {
      return !file.card.empty() && !relative(file).has_parent_path();
    });
    const SplitFinder finder(readme == files_.end() ? std::string_view() : readme->card);
    for (Candidate& file : files_) file.split = finder.Of(relative(file));
  }

  bool IsAllInSplits() const {
    return !Any([](const Candidate& file) { return file.IsData() && file.split == Split(); });
  }

  absl::Status KeepSplit(const DataRequest& request) {
    std::set<Split> splits;
    for (const Candidate& file : files_) {
      if (file.IsData() || file.IsPacked()) splits.insert(file.split);
    }
    ZEROD_ASSIGN_OR_RETURN(const std::set<Split> chosen, ChooseSplits(splits, request));
    if (chosen == splits) return absl::OkStatus();
    Drop(!request.split.empty() ? "not of the split " + request.split
         : request.held_out     ? "not the split for evaluation"
                                : "not of the train split",
         [&chosen](const Candidate& file) { return !chosen.contains(file.split); });
    return absl::OkStatus();
  }

  std::vector<Source> Finish() {
    std::vector<Source> sources;
    for (Candidate& file : files_) {
      if (file.binary_kind.empty()) {
        sources.push_back(std::move(file.source));
      } else {
        warnings_.Add(absl::StrCat("skipped: ", file.binary_kind, ", not text"),
                      file.source.path.native());
      }
    }
    return sources;
  }

 private:
  template <typename Predicate>
  bool Any(Predicate predicate) const {
    return std::ranges::any_of(files_, predicate);
  }

  template <typename Predicate>
  void Drop(std::string_view why, Predicate predicate) {
    for (const Candidate& file : files_) {
      if (predicate(file)) warnings_.Add(absl::StrCat("skipped: ", why), file.source.path.native());
    }
    std::erase_if(files_, predicate);
  }

  std::vector<Candidate> files_;
  Warnings& warnings_;
};

}  // namespace

absl::StatusOr<std::vector<Source>> ChooseSources(const DataRequest& request, Warnings& warnings) {
  ZEROD_ASSIGN_OR_RETURN(const DataFiles listed, ListDataFiles(request.data));
  const bool alone = listed.kind == DataFiles::Kind::kFile;
  std::vector<Candidate> files;
  for (const fs::path& path : listed.files) {
    if (!alone && !IsFile(path)) {
      warnings.Add("skipped: a broken link or a special file", path.native());
      continue;
    }
    ZEROD_ASSIGN_OR_RETURN(Candidate file, Examine(path, request, warnings));
    // A shard that is named as rows is never passed over.
    const bool is_shard = file.has_rows && request.format == DataFormat::kAuto;
    if (!file.binary_kind.empty() && (alone || is_shard)) {
      return BadData(path.native(), " is ", file.binary_kind,
                     ". Unpack or convert it to text, JSON Lines, CSV, Parquet or Arrow");
    }
    files.push_back(std::move(file));
  }

  Chooser chooser(std::move(files), warnings);
  chooser.FindSplits(DataBase(request.data));
  const bool is_tree = !alone && (request.format == DataFormat::kText || !chooser.IsDataset());
  if (!alone && !is_tree) chooser.KeepDataset();
  // A glob asks for all that it matches.
  const bool has_splits =
      listed.kind == DataFiles::Kind::kFolder && (!is_tree || chooser.IsAllInSplits());
  if (has_splits || !request.split.empty()) ZEROD_RETURN_IF_ERROR(chooser.KeepSplit(request));
  if (is_tree) chooser.KeepTextTree();
  return chooser.Finish();
}

absl::StatusOr<std::unique_ptr<RecordReader>> OpenRecords(const Source& source,
                                                          const ColumnNames& columns) {
  if (source.format == DataFormat::kParquet) {
    return ReadParquetRecords(source.path, ColumnsToRead(columns));
  }
  ZEROD_ASSIGN_OR_RETURN(TextReader text, TextReader::Open(source.path));
  if (source.format == DataFormat::kJson) return ReadJsonRecords(std::move(text));
  return ReadCsvRecords(std::move(text), source.format == DataFormat::kTsv ? '\t' : ',');
}

}  // namespace zerod
