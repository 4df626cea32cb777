#include "job/prepare/program_query.h"

#include <cstdio>
#include <memory>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "host/python.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

// Its value is the names of the data to open, each after a '/'.
constexpr char kQueryVariable[] = "ZEROD_QUERY";
// Sets the lines of an answer apart from whatever else a program prints.
constexpr std::string_view kMark = "zerod-catalog";
constexpr absl::Duration kLongestStart = absl::Minutes(2);
constexpr int kMostGpus = 1024;

// Returns whether the answer is complete.
bool TakeLine(std::string_view line, Catalog& catalog) {
  const std::vector<std::string> words = absl::StrSplit(line, ' ');
  if (words.size() < 2 || words[0] != kMark) return false;
  if (words[1] == "model" && words.size() == 3) catalog.models.push_back(words[2]);
  if (words[1] == "data" && words.size() == 3) catalog.data.push_back(words[2]);
  if (Catalog::Opened opened; words[1] == "opened" && words.size() == 5 &&
                              absl::SimpleAtoi(words[3], &opened.rows) &&
                              absl::Base64Unescape(words[4], &opened.version)) {
    catalog.opened[words[2]] = std::move(opened);
  }
  GpuList& list = catalog.gpus;
  if (Gpu gpu;
      words[1] == "gpu" && words.size() == 5 && absl::SimpleAtoi(words[2], &gpu.memory_bytes) &&
      absl::SimpleAtoi(words[3], &gpu.capability) && absl::Base64Unescape(words[4], &gpu.name)) {
    list.gpus.push_back(std::move(gpu));
  }
  if (words[1] == "no-gpu" && words.size() == 3) absl::Base64Unescape(words[2], &list.why_none);
  int count = 0;
  if (words[1] != "gpus" || words.size() != 3 || !absl::SimpleAtoi(words[2], &count) || count < 0 ||
      count > kMostGpus) {
    return false;
  }
  list.gpus.resize(count, {.name = "GPU"});  // An older program gives only their number.
  if (count == 0 && list.why_none.empty()) list.why_none = "the rank program can use 0 GPUs here";
  return true;
}

}  // namespace

absl::StatusOr<Catalog> QueryProgram(const std::string& program,
                                     const std::vector<std::string>& data_to_open,
                                     std::map<std::string, std::string> environment) {
  environment[kQueryVariable] = "/" + absl::StrJoin(data_to_open, "/");
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Subprocess> child,
                         Subprocess::Start({.argv = RankCommand(program),
                                            .environment = std::move(environment),
                                            .pipe_stdout = true}));
  for (Catalog catalog;;) {
    const absl::StatusOr<std::string> line =
        child->ReadLine(data_to_open.empty() ? kLongestStart : absl::InfiniteDuration());
    if (!line.ok()) break;
    if (TakeLine(*line, catalog)) return catalog;
  }
  const std::optional<ExitStatus> exit = child->Wait(absl::Seconds(5));
  return absl::InvalidArgumentError(absl::StrCat("the rank program ", program,
                                                 " did not say what it offers: it ",
                                                 exit ? exit->Describe() : "is silent"));
}

std::optional<std::vector<std::string>> PendingQuery() {
  const std::optional<std::string> value = FindVariable(kQueryVariable);
  if (!value) return std::nullopt;
  std::vector<std::string> names = absl::StrSplit(*value, '/', absl::SkipEmpty());
  return names;
}

void AnswerQuery(const Catalog& catalog) {
  absl::PrintF("\n");
  for (const std::string& name : catalog.models) absl::PrintF("%s model %s\n", kMark, name);
  for (const std::string& name : catalog.data) absl::PrintF("%s data %s\n", kMark, name);
  for (const auto& [name, data] : catalog.opened) {
    absl::PrintF("%s opened %s %d %s\n", kMark, name, data.rows, absl::Base64Escape(data.version));
  }
  const GpuList& list = catalog.gpus;
  for (const Gpu& gpu : list.gpus) {
    absl::PrintF("%s gpu %d %d %s\n", kMark, gpu.memory_bytes, gpu.capability,
                 absl::Base64Escape(gpu.name));
  }
  absl::PrintF("%s no-gpu %s\n", kMark, absl::Base64Escape(list.why_none));
  absl::PrintF("%s gpus %d\n", kMark, list.gpus.size());  // Always the last line.
  std::fflush(stdout);
}

}  // namespace zerod
