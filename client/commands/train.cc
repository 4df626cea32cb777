// zerod train: the flags of a job, and those of the processes that run it.

#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/local/train.h"
#include "host/flags/flag_types.h"
#include "host/subprocess.h"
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
  AddJobFlags(app, options);
  app.get_option("--workers")->check(CheckFitsOneMachine);
  AddLeaseFlag(app, options.lease.length);
  options.rank_program = SiblingProgram("zerod-rank");
  AddText(app, "--rank-program", options.rank_program, "PATH",
          "Training program for the workers to run, instead of zerod-rank");
}

}  // namespace zerod
