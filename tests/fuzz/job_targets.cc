#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/batch_plan.h"
#include "core/best_choice.h"
#include "core/job_description.h"
#include "core/status_macros.h"
#include "job/prepare/job_file.h"
#include "job/prepare/train_flags.h"
#include "tests/fuzz/targets.h"

namespace zerod::fuzz {
namespace {

std::vector<std::string> JobFileSeeds() {
  return {R"(# A comment.
model: &name org/model
data: [a.jsonl, "b\u00e9.csv"]
out: *name
data_weights:
  - 1
  - 0.5
keep-best: yes
seed: 7
epochs: ~
lora_targets: [q_proj, 'v_proj']
replicate_every: off
set: {optimizer.params.betas: [0.9, 0.95], zerod.seed: 1}
chat_template_kwargs: >-
  {"a": 1}
config:
  fp16: &on {enabled: true, loss_scale: !!str 0}
  bf16: *on
)",
          R"({"model": "/m", "data": "s3://b/\ud83d\ude00", "out": "/o", "steps": 3, "lr": 1e-4,
	"no_shuffle": true, "precision": "bf16", "data_format": "csv", "checkpoint_seconds": 0,
	"config": {"train_batch_size": 8}, "recorded": {"steps": 3, "model": "a", "data": null}})"};
}

absl::Status RunJobFile(std::string_view input) {
  static TrainOptions unused;
  static CLI::App command;
  if (command.get_option_no_throw("--job") == nullptr) {
    AddJobFileFlag(command);
    AddJobFlags(command, unused);
  }
  IsRecordOfJob(std::string(input));
  absl::StatusOr<std::vector<std::string>> words =
      WithJobFile(command, {"--seed=5", "--job=" + WriteScratch("job.yaml", input).native()});
  ZEROD_RETURN_IF_ERROR(Verdict(words.status()));
  words->pop_back();  // ParseJobFlags() has no --job.
  for (const std::string& word : *words) {
    Require(command.get_option_no_throw(word.substr(0, word.find('='))) != nullptr &&
                word.starts_with("--") && !word.starts_with("--job="),
            "a file gives only the command's flags, and names no other file of flags");
  }
  const absl::StatusOr<TrainOptions> options = ParseJobFlags(*words);
  ZEROD_RETURN_IF_ERROR(Verdict(options.status()));
  Require(options->flags.seed == 5, "the command line wins");
  CompareWithRecord(*options, JobSpec());
  return absl::OkStatus();
}

// A line for each KEY=VALUE.
std::vector<std::string> DescriptionSeeds() {
  const BuiltInSpec model{.model_dir = "/m",
                          .model_config = "{}",
                          .chat_template = "t",
                          .end_tokens = {1, 2},
                          .weights_precision = Precision::kBf16,
                          .vocab = 9,
                          .trained_tokens = {8},
                          .omits_base = true};
  const JobSpec jobs[] = {{.workload = model,
                           .steps = 3,
                           .data_parts = {{5, 1}, {100, 3}, {1, 2}},
                           .patience = 2,
                           .fitting_workers = WorkerCounts::Parse("1,3-6,9-"),
                           .eval_fingerprint = "e"},
                          {.workload = ProgramSpec{.model = "net", .eval_data = "held-out"},
                           .row_limit = 20,
                           .most_threads = 4}};
  std::vector<std::string> seeds;
  for (const JobSpec& job : jobs) {
    seeds.push_back(absl::StrCat(absl::StrJoin(DescriptionOf(job), "\n", absl::PairFormatter("=")),
                                 "\n", kBestKey, "=2 0.5 1"));
  }
  return seeds;
}

void CheckMixture(const JobSpec& job) {
  BatchPlan plan{
      .shape = {.rows = 8, .micro_batches = 2}, .shuffle = job.shuffle, .parts = job.data_parts};
  for (const DataPart& part : plan.parts) {
    Require(!__builtin_add_overflow(plan.dataset_rows, part.rows, &plan.dataset_rows),
            "the parts' rows can be counted");
  }
  for (const int64_t step : {int64_t{1}, int64_t{1} << 40}) {
    for (const int64_t row : plan.Rows(step, 1))
      Require(row >= 0 && row < plan.dataset_rows, "a row is in the data");
  }
}

absl::Status RunDescription(std::string_view input) {
  JobDescription description;
  for (const std::string_view line : absl::StrSplit(input, '\n')) {
    description.insert(
        std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits('=', 1))));
  }
  JobSpec submitted{.workload = DescribedWorkload(description)};
  const absl::Status completed = Verdict(CompleteFromDescription(description, submitted));
  const absl::StatusOr<JobSpec> job = DescribedJob(description, "");
  ZEROD_RETURN_IF_ERROR(Verdict(job.status()));
  Require(completed.ok(), "a job that can resume can be submitted");
  Require(DescribedJob(DescriptionOf(*job), "") == job, "a job reads back as it was written");
  CheckMixture(*job);

  if (std::optional<BestChoice> best = BestChoice::In(description, job->eval_fingerprint)) {
    best->Consider(/*its_step=*/4, /*its_loss=*/1);
    description[kBestKey] = best->Format();
    Require(BestChoice::In(description, job->eval_fingerprint).value().step == best->step,
            "the best step reads back");
  }
  return absl::OkStatus();
}

}  // namespace

const Target kJobFlags = {"job_file", JobFileSeeds, RunJobFile};
const Target kDescription = {"job_description", DescriptionSeeds, RunDescription};

}  // namespace zerod::fuzz
