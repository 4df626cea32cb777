#include "worker/data/prepare_data.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "worker/data/json_rows.h"
#include "worker/data/text_reader.h"
#include "worker/data/token_cache_writer.h"
#include "worker/data/tokenizer.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// One line for each kind of warning, however many files or rows it concerns.
class Warnings {
 public:
  void Add(const std::string& what, std::string_view where) {
    Places& places = places_[what];
    if (places.count++ == 0) places.first = where;
  }

  std::vector<std::string> Lines() const {
    std::vector<std::string> lines;
    lines.reserve(places_.size());
    for (const auto& [what, places] : places_) {
      const int64_t more = places.count - 1;
      lines.push_back(absl::StrCat(
          places.first, more > 0 ? absl::StrCat(" and ", more, " more") : "", ": ", what));
    }
    return lines;
  }

 private:
  struct Places {
    std::string first;
    int64_t count = 0;
  };
  std::map<std::string, Places> places_;
};

// Follows links, and enters each folder once. The --out of a run is not data.
void ListFiles(const fs::path& dir, std::set<fs::path>& entered, std::vector<fs::path>& files) {
  if (!entered.insert(fs::canonical(dir)).second) return;
  const std::set<fs::path> entries{fs::directory_iterator(dir), fs::directory_iterator()};
  for (const fs::path& entry : entries) {
    if (entry.filename().string().starts_with('.')) continue;
    if (IsDirectory(entry)) {
      if (!IsFile(entry / "state/zerod.lock")) ListFiles(entry, entered, files);
    } else {
      files.push_back(entry);
    }
  }
}

bool BeginsLikeTokenRows(std::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return text.starts_with('{') &&
         absl::StrContains(text.substr(0, text.find('\n')), "\"input_ids\"");
}

class Preparer {
 public:
  Preparer(const DataRequest& request, TokenCacheWriter writer)
      : request_(request), writer_(std::move(writer)) {}

  absl::Status AddFile(const fs::path& path, bool in_folder) {
    if (in_folder && !IsFile(path)) {
      warnings_.Add("skipped: a broken link or a special file", path.string());
      return absl::OkStatus();
    }
    absl::StatusOr<TextReader> reader = TextReader::Open(path);
    if (!reader.ok()) return Invalid(reader.status().message());
    if (const std::string_view kind = reader->binary_kind(); !kind.empty()) {
      if (!in_folder) {
        return Invalid(path.string(), " is ", kind,
                       ", not text. Unpack or convert it to text, or to JSON Lines with input_ids");
      }
      warnings_.Add(absl::StrCat("skipped: ", kind, ", not text"), path.string());
      return absl::OkStatus();
    }

    std::string text;
    ZEROD_RETURN_IF_ERROR(reader->ReadMore(text));
    if (text.empty()) return absl::OkStatus();
    const std::string extension = absl::AsciiStrToLower(path.extension().string());
    if (extension == ".jsonl" || extension == ".ndjson" || (extension == ".json" && !in_folder) ||
        BeginsLikeTokenRows(text)) {
      has_json_rows_ = true;
      return AddJsonLines(*reader, std::move(text));
    }
    if (extension == ".json" || extension == ".csv" || extension == ".tsv") {
      warnings_.Add("read as plain text, with its keys and punctuation", path.string());
    }
    return AddText(*reader, std::move(text));
  }

  absl::StatusOr<std::vector<std::string>> Finish() {
    ZEROD_RETURN_IF_ERROR(EndTextRow());
    const std::string data = request_.data.string();
    if (has_json_rows_ && tokenizer_.has_value()) {
      warnings_.Add("holds both text and rows of input_ids, and both are used", data);
    }
    std::vector<std::string> warnings = warnings_.Lines();
    if (writer_.targets() == 0) {
      std::string message = absl::StrCat(
          data, writer_.rows() == 0 ? " holds no text and no rows"
                                    : " has nothing to predict: a row needs a label other than "
                                      "-100 after its first token");
      for (const std::string& warning : warnings) absl::StrAppend(&message, "; ", warning);
      return Invalid(message);
    }
    ZEROD_RETURN_IF_ERROR(writer_.Finish());
    return warnings;
  }

 private:
  absl::Status AddJsonLines(TextReader& reader, std::string text) {
    int64_t line = 0;
    size_t searched = 0;
    while (true) {
      if (reader.done()) text += '\n';
      size_t begin = 0;
      for (size_t end = text.find('\n', searched); end != std::string::npos;
           end = text.find('\n', begin)) {
        ZEROD_RETURN_IF_ERROR(AddJsonLine(std::string_view(text).substr(begin, end - begin),
                                          absl::StrCat(reader.path().string(), ":", ++line)));
        begin = end + 1;
      }
      if (reader.done()) return absl::OkStatus();
      text.erase(0, begin);
      searched = text.size();
      ZEROD_RETURN_IF_ERROR(reader.ReadMore(text));
    }
  }

  absl::Status AddJsonLine(std::string_view line, std::string_view where) {
    // Files that were joined with `cat` keep their byte order marks.
    line = absl::StripPrefix(line, "\xef\xbb\xbf");
    if (absl::StripAsciiWhitespace(line).empty()) return absl::OkStatus();
    absl::StatusOr<JsonRow> row = ParseJsonRow(line, request_.vocab);
    if (!row.ok()) return Invalid(where, ": ", row.status().message());
    for (const std::string& key : row->unused_keys) {
      constexpr size_t kMaxKeysNamed = 8;
      if (unused_keys_.size() < kMaxKeysNamed) unused_keys_.insert(key);
      warnings_.Add(unused_keys_.contains(key) ? absl::StrCat("the key '", key, "' is not used")
                                               : "further keys are not used",
                    where);
    }
    if (row->had_labelled_padding) {
      warnings_.Add("labels where attention_mask is 0 are not trained on", where);
    }
    if (const int64_t limit = request_.max_row_tokens; limit > 0 && std::ssize(row->ids) > limit) {
      row->ids.resize(limit);
      row->labels.resize(limit);
      warnings_.Add(absl::StrCat("cut short to ", limit, " tokens"), where);
    }
    return writer_.Add({row->ids, row->labels});
  }

  absl::Status AddText(TextReader& reader, std::string text) {
    const std::string file = reader.path().string();
    const auto in_file = [&](const absl::Status& status) {
      return status.ok() ? status : Invalid(file, ": ", status.message());
    };
    ZEROD_RETURN_IF_ERROR(LoadTokenizer(file));
    Encoding encoding{.ids = tokenizer_->leading_ids()};
    while (!reader.done()) {
      ZEROD_RETURN_IF_ERROR(in_file(tokenizer_->EncodeSettled(text, encoding)));
      ZEROD_RETURN_IF_ERROR(AddTextTokens(encoding.ids, file));
      encoding.ids.clear();
      ZEROD_RETURN_IF_ERROR(reader.ReadMore(text));
    }
    ZEROD_RETURN_IF_ERROR(in_file(tokenizer_->Encode(text, encoding)));
    const std::vector<int32_t>& trailing = tokenizer_->trailing_ids();
    encoding.ids.insert(encoding.ids.end(), trailing.begin(), trailing.end());
    if (request_.eos_token.has_value() &&
        (trailing.empty() || trailing.back() != *request_.eos_token)) {
      encoding.ids.push_back(*request_.eos_token);
    }
    if (encoding.lost_bytes > 0) {
      warnings_.Add("bytes for which the tokenizer has no token are lost", file);
    }
    return AddTextTokens(encoding.ids, file);
  }

  absl::Status LoadTokenizer(std::string_view text_file) {
    if (tokenizer_.has_value()) return absl::OkStatus();
    if (request_.text_row_tokens < 2) {
      return Invalid("a row of text needs at least 2 tokens. Raise --seq-len");
    }
    const fs::path path = request_.model_dir / "tokenizer.json";
    if (!IsFile(path)) {
      return Invalid(text_file, " is text, but ", request_.model_dir.string(),
                     " has no tokenizer.json. Add one with the tokenizer's save_pretrained(), or "
                     "give --data JSON Lines with input_ids");
    }
    ZEROD_ASSIGN_OR_RETURN(tokenizer_, Tokenizer::Load(path));
    return absl::OkStatus();
  }

  absl::Status AddTextTokens(const std::vector<int32_t>& ids, std::string_view file) {
    for (const int32_t id : ids) {
      if (id < 0 || id >= request_.vocab) {
        return Invalid(file, ": token ", id, " is outside the model's vocabulary of ",
                       request_.vocab, ". tokenizer.json or eos_token_id does not fit the model");
      }
      text_row_.push_back(id);
      if (std::ssize(text_row_) == request_.text_row_tokens) ZEROD_RETURN_IF_ERROR(EndTextRow());
    }
    return absl::OkStatus();
  }

  absl::Status EndTextRow() {
    if (!text_row_.empty()) ZEROD_RETURN_IF_ERROR(writer_.Add({text_row_, text_row_}));
    text_row_.clear();
    return absl::OkStatus();
  }

  const DataRequest& request_;
  TokenCacheWriter writer_;
  Warnings warnings_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<int32_t> text_row_;  // Runs on from one file into the next.
  std::set<std::string> unused_keys_;
  bool has_json_rows_ = false;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> PrepareData(const DataRequest& request,
                                                     const fs::path& cache_file) {
  const bool is_folder = IsDirectory(request.data);
  std::vector<fs::path> files;
  try {
    if (!fs::exists(request.data)) {
      return Invalid("there is no file or folder '", request.data.string(),
                     "'. Give --data a text file, JSON Lines with input_ids, or a folder of them");
    }
    std::set<fs::path> entered;
    if (is_folder) {
      ListFiles(request.data, entered, files);
    } else {
      files.push_back(request.data);
    }
  } catch (const fs::filesystem_error& error) {
    return Invalid("cannot read ", error.path1().string(), ": ", error.code().message());
  }

  ZEROD_ASSIGN_OR_RETURN(TokenCacheWriter writer, TokenCacheWriter::Create(cache_file));
  Preparer preparer(request, std::move(writer));
  for (const fs::path& file : files) ZEROD_RETURN_IF_ERROR(preparer.AddFile(file, is_folder));
  return preparer.Finish();
}

}  // namespace zerod
