#include "data/prepare_data.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "data/data_sources.h"
#include "data/read_rows.h"
#include "data/readers/bad_data.h"
#include "data/token_cache_writer.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Raise it whenever the same files and flags come to give other rows.
constexpr int kRulesVersion = 3;
constexpr int kFirstReleasedRules = 2;
// A cache's note is its key, its summary, its end tokens and its warnings, with this between them.
// Under older rules, only the first two are sure to be there. The rows of each of several sources
// follow the end tokens, after a semicolon.
constexpr std::string_view kNoteSeparator("\0", 1);

void HashText(std::string_view text, Hasher& hasher) {
  hasher.Add(absl::StrCat(text.size(), ":", text));
}

absl::Status HashFile(const fs::path& path, Hasher& hasher) {
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(path));
  hasher.Add(absl::StrCat(file.size(), ":"));
  return file.ReadPieces(0, file.size(), [&](std::string_view piece) {
    hasher.Add(piece);
    return absl::OkStatus();
  });
}

// Those that the tokenizer and the chat template may read.
std::set<fs::path> TokenizerFiles(const DataRequest& request) {
  std::set<fs::path> files = {request.chat_template};
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "chat_template.json", "config.json"}) {
    files.insert(request.model_dir / name);
  }
  if (request.prefers_transformers || !IsFile(request.model_dir / "tokenizer.json")) {
    for (const std::string& name : ListModelFiles(request.model_dir)) {
      if (HasTokenizer({name})) files.insert(request.model_dir / name);
    }
  }
  std::error_code missing;
  files.insert(fs::directory_iterator(request.model_dir / "additional_chat_templates", missing),
               fs::directory_iterator());
  std::erase_if(files, [](const fs::path& file) { return !IsFile(file); });
  return files;
}

// One of the request's sources.
struct Part {
  DataRequest request;
  std::vector<Source> sources;
  Warnings warnings;
};

absl::StatusOr<std::vector<Part>> ChooseParts(const DataRequest& request) {
  std::vector<Part> parts(1 + request.more_data.size(), Part{request});
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) parts[i].request.data = request.more_data[i - 1];
    ZEROD_ASSIGN_OR_RETURN(parts[i].sources, ChooseSources(parts[i].request, parts[i].warnings));
  }
  return parts;
}

absl::Status HashPart(const Part& part, int rules, Hasher& hasher) {
  const auto& [request, sources, warnings] = part;
  HashText(absl::StrJoin({int64_t{rules}, request.vocab, request.eos_token.value_or(-1),
                          request.text_row_tokens, request.max_row_tokens,
                          request.example_row_tokens, int64_t{request.pack}},
                         " "),
           hasher);
  HashText(absl::StrJoin(request.columns, "\n", absl::PairFormatter("=")), hasher);
  HashText(request.chat_template.native(), hasher);
  if (!request.template_kwargs.empty()) HashText(request.template_kwargs, hasher);
  if (request.prefers_transformers) HashText("transformers", hasher);
  if (request.eval_fraction > 0) {
    HashText(
        absl::StrCat(ExactText(request.eval_fraction), request.reads_fraction ? " in" : " out"),
        hasher);
  }
  HashText(absl::StrJoin(warnings.Lines(0), "\n"), hasher);
  for (const fs::path& file : TokenizerFiles(request)) {
    HashText(file.filename().native(), hasher);
    ZEROD_RETURN_IF_ERROR(HashFile(file, hasher));
  }
  for (const Source& source : sources) {
    HashText(absl::StrCat(static_cast<int>(source.format), source.path.native()), hasher);
    ZEROD_RETURN_IF_ERROR(HashFile(source.path, hasher));
  }
  return absl::OkStatus();
}

// Of all that the rows and the warnings depend on. It reads the files rather than trust their
// times, which takes a small part of what tokenizing them would.
absl::StatusOr<std::string> CacheKey(const std::vector<Part>& parts, int rules) {
  Hasher hasher;
  for (const Part& part : parts) ZEROD_RETURN_IF_ERROR(HashPart(part, rules, hasher));
  return hasher.Hex();
}

// A cache is never changed in place, so two names can share it.
absl::Status LinkOrCopy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (fs::equivalent(from, to, error)) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(to));
  fs::create_hard_link(from, staged.path(), error);
  if (error) {
    fs::copy_file(from, staged.path(), error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot copy " + from.native());
    ZEROD_ASSIGN_OR_RETURN(const File copy, File::Open(staged.path()));
    ZEROD_RETURN_IF_ERROR(copy.Sync());
  }
  return staged.Publish();
}

// Empty unless the cache has `key` and is intact.
std::vector<std::string> NoteOf(const fs::path& file, std::string_view key) {
  const absl::StatusOr<TokenCache> cache = TokenCache::Open(file);
  if (!cache.ok()) return {};
  std::vector<std::string> note = absl::StrSplit(cache->note(), kNoteSeparator);
  if (note.size() < 2 || note[0] != key || !IsIntact(file)) return {};
  return note;
}

std::optional<PreparedData> FindReusable(const fs::path& file, std::string_view key) {
  const std::vector<std::string> note = NoteOf(file, key);
  if (note.size() < 3) return std::nullopt;
  PreparedData prepared{
      .summary = note[1], .warnings{note.begin() + 3, note.end()}, .reused = true};
  const std::pair<std::string_view, std::string_view> numbers = absl::StrSplit(note[2], ';');
  for (const std::string_view token : absl::StrSplit(numbers.first, ' ')) {
    if (int32_t id = 0; absl::SimpleAtoi(token, &id)) prepared.end_tokens.insert(id);
  }
  for (const std::string_view count : absl::StrSplit(numbers.second, ' ')) {
    if (int64_t rows = 0; absl::SimpleAtoi(count, &rows)) prepared.part_rows.push_back(rows);
  }
  return prepared;
}

bool HasRows(const fs::path& file, std::string_view fingerprint) {
  const absl::StatusOr<TokenCache> cache = TokenCache::Open(file);
  return cache.ok() && cache->fingerprint() == fingerprint;
}

// A job that began under older rules could not go on with other rows.
absl::Status KeepResumedRows(const std::vector<Part>& parts, const fs::path& cache_file,
                             const PrepareOptions& options, PreparedData& prepared) {
  if (HasRows(cache_file, options.resumed_rows) ||
      !HasRows(options.earlier_cache, options.resumed_rows)) {
    return absl::OkStatus();
  }
  for (int rules = kFirstReleasedRules; rules < kRulesVersion; ++rules) {
    ZEROD_ASSIGN_OR_RETURN(const std::string key, CacheKey(parts, rules));
    const std::vector<std::string> note = NoteOf(options.earlier_cache, key);
    if (note.empty()) continue;
    prepared.summary = note[1];
    prepared.reused = true;
    prepared.warnings = {absl::StrCat(
        parts[0].request.data.native(),
        ": the job keeps the rows that an earlier zerod made. This one reads the data otherwise, "
        "as `zerod plan` shows. To train on those rows, use a new --out")};
    return LinkOrCopy(options.earlier_cache, cache_file);
  }
  return absl::OkStatus();
}

absl::StatusOr<PreparedData> Tokenize(const std::vector<Part>& parts, const std::string& key,
                                      const fs::path& cache_file, const PrepareOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(TokenCacheWriter writer, TokenCacheWriter::Create(cache_file));
  ExampleMaker maker(parts[0].request);
  PreparedData prepared;
  int64_t targets = 0;
  for (const auto& [request, sources, warnings] : parts) {
    ZEROD_ASSIGN_OR_RETURN(ReadTotals totals,
                           ReadRows(request, sources, warnings, maker,
                                    {.sink = [&writer](TokenRow row) { return writer.Add(row); },
                                     .on_progress = options.on_progress}));
    if (parts.size() > 1) {
      absl::StrAppend(&prepared.summary, "\n  ", request.data.native(), ": ");
      prepared.part_rows.push_back(totals.rows);
    }
    prepared.summary += totals.Describe();
    std::ranges::move(totals.warnings, std::back_inserter(prepared.warnings));
    prepared.end_tokens.merge(totals.end_tokens);
    targets += totals.targets;
  }
  if (targets == 0) {
    return BadData("--eval-fraction ", parts[0].request.eval_fraction,
                   " holds out nothing to evaluate on. Raise it, or give --eval-data");
  }
  std::string note = absl::StrCat(key, kNoteSeparator, prepared.summary, kNoteSeparator,
                                  absl::StrJoin(prepared.end_tokens, " "));
  if (parts.size() > 1) absl::StrAppend(&note, ";", absl::StrJoin(prepared.part_rows, " "));
  for (const std::string& warning : prepared.warnings)
    absl::StrAppend(&note, kNoteSeparator, warning);
  ZEROD_RETURN_IF_ERROR(writer.Finish(note));
  return prepared;
}

}  // namespace

absl::StatusOr<PreparedData> PrepareData(const DataRequest& request, const fs::path& cache_file,
                                         const PrepareOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Part> parts, ChooseParts(request));
  ZEROD_ASSIGN_OR_RETURN(const std::string key, CacheKey(parts, kRulesVersion));
  std::optional<PreparedData> prepared = FindReusable(options.earlier_cache, key);
  if (prepared) {
    ZEROD_RETURN_IF_ERROR(LinkOrCopy(options.earlier_cache, cache_file));
  } else {
    ZEROD_ASSIGN_OR_RETURN(prepared, Tokenize(parts, key, cache_file, options));
    ZEROD_RETURN_IF_ERROR(KeepResumedRows(parts, cache_file, options, *prepared));
  }
  for (const Part& part : parts) {
    for (const Source& source : part.sources) prepared->files.push_back(source.path);
  }
  return *std::move(prepared);
}

}  // namespace zerod
