// zerod train and eval: the flags of a job, and those of the processes that run it.

#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/local/train.h"
#include "host/flags/flag_types.h"
#include "host/subprocess.h"
#include "job/prepare/job_file.h"
#include "job/prepare/train_flags.h"

namespace zerod {
namespace {

std::string CheckFitsOneMachine(const std::string& text) {
  int workers = 0;
  if (absl::SimpleAtoi(text, &workers) && workers >= 1 && workers <= kMostLocalWorkers) return "";
  return absl::StrCat("'", text, "' is not a whole number from 1 to ", kMostLocalWorkers);
}

}  // namespace

void AddTrainCommand(Commands& commands) {
  auto [app, options] = commands.Add<TrainOptions>("train", "Train a model on this machine", Train);
  AddJobFileFlag(app);
  AddJobFlags(app, options);
  app.get_option("--workers")->check(CheckFitsOneMachine);
  AddLeaseFlag(app, options.lease.length);
  options.rank_program = SiblingProgram("zerod-rank");
  AddText(app, "--rank-program", options.rank_program, "PATH",
          "Training program for the workers to run, instead of zerod-rank");
  app.footer(
      "Example:\n  zerod train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl \\\n"
      "    --out run --lora-rank 8 --epochs 3 --eval-fraction 0.1 --keep-best");
}

void AddEvalCommand(Commands& commands) {
  auto [app, options] = commands.Add<EvalOptions>(
      "eval", "Measure a model's loss and perplexity on some data", Evaluate);
  app.add_flag("--json", options.json, "Print the result as JSON");
  AddEvalFlags(app, options.job);
  app.get_option("--workers")->check(CheckFitsOneMachine);
  options.job.rank_program = SiblingProgram("zerod-rank");
  app.footer("Example:\n  zerod eval --model run/model --data held_out.jsonl");
}

}  // namespace zerod
