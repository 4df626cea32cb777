#include "job/prepare/job_data.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "data/data_files.h"
#include "data/prepare_data.h"
#include "data/rows/examples.h"
#include "data/rows/row_shapes.h"
#include "host/host.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultTextRow = 256;
constexpr int64_t kDefaultExampleRow = 1024;
constexpr int64_t kDefaultEvaluations = 10;
constexpr double kWeightScale = 1e6;  // Makes a whole number of each of --data-weights.

absl::Status CheckNamesFiles(std::string_view flag, const fs::path& data) {
  if (IsFile(data) || IsDirectory(data)) return absl::OkStatus();
  const absl::Status listed = ListDataFiles(data).status();
  return listed.ok() ? listed
                     : absl::InvalidArgumentError(absl::StrCat(flag, ": ", listed.message()));
}

absl::StatusOr<PreparedData> PrepareWithProgress(const DataRequest& request, const fs::path& cache,
                                                 const fs::path& earlier_cache,
                                                 const std::string& resumed_rows,
                                                 Observer& observer) {
  const std::string& name = request.data.native();
  absl::Time shown = absl::Now();
  const auto on_progress = [&](double part) {
    const absl::Time now = absl::Now();
    if (now - shown < absl::Milliseconds(250)) return;
    shown = now;
    observer.Doing(absl::StrCat("Tokenizing ", name, ": ", static_cast<int>(100 * part), "%"));
  };
  observer.Doing(absl::StrCat("Reading ", name));
  absl::StatusOr<PreparedData> prepared =
      PrepareData(request, cache, {earlier_cache, on_progress, resumed_rows});
  observer.Doing("");
  return prepared;
}

void Report(std::string_view title, const PreparedData& prepared, JobData& data) {
  absl::StrAppend(&data.summary, data.summary.empty() ? "" : "\n", title,
                  prepared.part_rows.empty() ? ": " : ":", prepared.summary,
                  prepared.reused ? " (from the cache)" : "");
  for (const std::string& warning : prepared.warnings) {
    if (std::ranges::count(data.warnings, warning) == 0) data.warnings.push_back(warning);
  }
}

std::optional<fs::path> FileInBoth(const PreparedData& train, const PreparedData& eval) {
  std::error_code ignored;
  std::set<fs::path> trained;
  for (const fs::path& file : train.files) trained.insert(fs::canonical(file, ignored));
  for (const fs::path& file : eval.files) {
    if (trained.contains(fs::canonical(file, ignored))) return file;
  }
  return std::nullopt;
}

absl::Status CheckShares(const TrainOptions& options) {
  const std::vector<double>& weights = options.data_weights;
  if (const size_t sources = 1 + options.more_data.size();
      !weights.empty() && weights.size() != sources) {
    return absl::InvalidArgumentError(
        absl::StrCat("--data-weights has ", Counted(std::ssize(weights), "weight"), " for ",
                     sources, " --data. Give one for each, in their order"));
  }
  for (const double weight : weights) {
    if (weight >= 1 / kWeightScale && weight <= kWeightScale) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("--data-weights must be from 1e-6 to 1e6, not ", weight));
  }
  if (const auto part = options.eval_fraction; part && (*part < 1 / kWeightScale || *part >= 1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--eval-fraction must be at least 1e-6 and below 1, not ", *part));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckDataOptions(const TrainOptions& options) {
  ZEROD_RETURN_IF_ERROR(CheckShares(options));
  // A plan needs no data.
  if (!options.data.empty()) ZEROD_RETURN_IF_ERROR(CheckNamesFiles("--data", options.data));
  for (const std::string& data : options.more_data)
    ZEROD_RETURN_IF_ERROR(CheckNamesFiles("--data", data));
  if (options.eval_data) ZEROD_RETURN_IF_ERROR(CheckNamesFiles("--eval-data", *options.eval_data));
  if (options.chat_template && !IsFile(*options.chat_template)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--chat-template: there is no file '", *options.chat_template, "'. Name a Jinja template"));
  }
  ZEROD_RETURN_IF_ERROR(ParseTemplateKwargs(options.template_kwargs).status());
  return CheckColumnNames(options.columns);
}

absl::StatusOr<DataRequest> DataRequestFor(const TrainOptions& options, const FoundModel& found) {
  const ModelSpec& model = found.spec;
  const bool may_pack = !model.outline || (model.outline->keeps_examples_apart &&
                                           !(found.adapter && found.adapter->is_prompt));
  const int64_t positions = model.max_positions;
  if (options.seq_len > positions) {
    return absl::InvalidArgumentError(absl::StrCat("--seq-len ", *options.seq_len,
                                                   " is more than the model's ", positions,
                                                   " positions. Use at most that."));
  }
  return DataRequest{
      .data = options.data,
      .model_dir = found.files_dir,
      .vocab = model.vocab,
      .eos_token = model.eos_token,
      .text_row_tokens = options.seq_len.value_or(std::min(positions, kDefaultTextRow)),
      .max_row_tokens = options.seq_len.value_or(positions),
      .example_row_tokens = options.seq_len.value_or(std::min(positions, kDefaultExampleRow)),
      .pack = may_pack && !options.no_packing,
      .format = options.data_format,
      .columns = options.columns,
      .chat_template = options.chat_template.value_or(""),
      .template_kwargs = options.template_kwargs,
      .split = options.split,
      .held_out = options.only_evaluates,
      .threads = InspectHost().cores,
      .more_data{options.more_data.begin(), options.more_data.end()},
      .eval_fraction = options.eval_fraction.value_or(0),
      .transformers = found.transformers,
      .prefers_transformers = model.outline != nullptr};
}

absl::StatusOr<JobData> PrepareJobData(const TrainOptions& options, const DataRequest& request,
                                       const fs::path& token_cache, const fs::path& earlier_cache,
                                       const std::string& resumed_rows, Observer& observer) {
  // The smaller of the two comes first, so that a fault in it is found early.
  std::optional<PreparedData> eval;
  if (options.evaluates()) {
    DataRequest held_out = request;
    held_out.reads_fraction = !options.eval_data;
    if (options.eval_data) {
      held_out.data = *options.eval_data;
      held_out.more_data.clear();
      held_out.split = options.eval_split;
      held_out.held_out = true;
    }
    ZEROD_ASSIGN_OR_RETURN(eval, PrepareWithProgress(held_out, EvalCacheOf(token_cache),
                                                     EvalCacheOf(earlier_cache), "", observer));
  }
  ZEROD_ASSIGN_OR_RETURN(
      const PreparedData train,
      PrepareWithProgress(request, token_cache, earlier_cache, resumed_rows, observer));
  JobData data{.end_tokens = train.end_tokens};
  for (size_t i = 0; i < train.part_rows.size() && i < options.data_weights.size(); ++i) {
    data.parts.push_back(
        {train.part_rows[i], std::llround(options.data_weights[i] * kWeightScale)});
  }
  Report("Data", train, data);
  if (!eval) return data;
  Report("Evaluation data", *eval, data);
  if (const std::optional<fs::path> file = FileInBoth(train, *eval); file && options.eval_data) {
    data.warnings.push_back(absl::StrCat(file->native(), " is in both --data and --eval-data"));
  }
  return data;
}

int64_t EvalInterval(const TrainOptions& options, int64_t steps) {
  if (!options.evaluates()) return 0;
  return options.eval_every.value_or((steps - 1) / kDefaultEvaluations + 1);
}

}  // namespace zerod
