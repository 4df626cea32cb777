#include "data/prepare_data.h"

#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "data/data_sources.h"
#include "data/read_rows.h"
#include "data/token_cache_writer.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Raise it whenever the same files and flags come to give other rows.
constexpr int kRulesVersion = 2;
// A cache's note is its key, its summary and its warnings, with this between them.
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
  std::error_code missing;
  files.insert(fs::directory_iterator(request.model_dir / "additional_chat_templates", missing),
               fs::directory_iterator());
  std::erase_if(files, [](const fs::path& file) { return !IsFile(file); });
  return files;
}

// Of all that the rows and the warnings depend on. It reads the files rather than trust their
// times, which takes a small part of what tokenizing them would.
absl::StatusOr<std::string> CacheKey(const DataRequest& request, const std::vector<Source>& sources,
                                     const Warnings& warnings) {
  Hasher hasher;
  HashText(absl::StrJoin({int64_t{kRulesVersion}, request.vocab, request.eos_token.value_or(-1),
                          request.text_row_tokens, request.max_row_tokens,
                          request.example_row_tokens, int64_t{request.pack}},
                         " "),
           hasher);
  HashText(absl::StrJoin(request.columns, "\n", absl::PairFormatter("=")), hasher);
  HashText(request.chat_template.native(), hasher);
  HashText(absl::StrJoin(warnings.Lines(0), "\n"), hasher);
  for (const fs::path& file : TokenizerFiles(request)) {
    HashText(file.filename().native(), hasher);
    ZEROD_RETURN_IF_ERROR(HashFile(file, hasher));
  }
  for (const Source& source : sources) {
    HashText(absl::StrCat(static_cast<int>(source.format), source.path.native()), hasher);
    ZEROD_RETURN_IF_ERROR(HashFile(source.path, hasher));
  }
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

std::optional<PreparedData> FindReusable(const fs::path& file, std::string_view key) {
  const absl::StatusOr<TokenCache> cache = TokenCache::Open(file);
  if (!cache.ok()) return std::nullopt;
  const std::vector<std::string> note = absl::StrSplit(cache->note(), kNoteSeparator);
  if (note.size() < 2 || note[0] != key || !IsIntact(file)) return std::nullopt;
  return PreparedData{.summary = note[1], .warnings{note.begin() + 2, note.end()}, .reused = true};
}

absl::StatusOr<PreparedData> Tokenize(const DataRequest& request,
                                      const std::vector<Source>& sources, const Warnings& warnings,
                                      const std::string& key, const fs::path& cache_file,
                                      const PrepareOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(TokenCacheWriter writer, TokenCacheWriter::Create(cache_file));
  ExampleMaker maker(request);
  ZEROD_ASSIGN_OR_RETURN(ReadTotals totals,
                         ReadRows(request, sources, warnings, maker,
                                  {.sink = [&writer](TokenRow row) { return writer.Add(row); },
                                   .on_progress = options.on_progress}));
  PreparedData prepared{.summary = totals.Describe(), .warnings = std::move(totals.warnings)};
  std::string note = absl::StrCat(key, kNoteSeparator, prepared.summary);
  for (const std::string& warning : prepared.warnings)
    absl::StrAppend(&note, kNoteSeparator, warning);
  ZEROD_RETURN_IF_ERROR(writer.Finish(note));
  return prepared;
}

}  // namespace

absl::StatusOr<PreparedData> PrepareData(const DataRequest& request, const fs::path& cache_file,
                                         const PrepareOptions& options) {
  Warnings warnings;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Source> sources, ChooseSources(request, warnings));
  ZEROD_ASSIGN_OR_RETURN(const std::string key, CacheKey(request, sources, warnings));
  std::optional<PreparedData> prepared = FindReusable(options.earlier_cache, key);
  if (prepared) {
    ZEROD_RETURN_IF_ERROR(LinkOrCopy(options.earlier_cache, cache_file));
  } else {
    ZEROD_ASSIGN_OR_RETURN(prepared,
                           Tokenize(request, sources, warnings, key, cache_file, options));
  }
  for (const Source& source : sources) prepared->files.push_back(source.path);
  return *std::move(prepared);
}

}  // namespace zerod
