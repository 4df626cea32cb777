// zerod: the command line.

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/export.h"
#include "client/local_cluster.h"
#include "client/steer.h"
#include "client/train.h"
#include "worker/agent/subprocess.h"

namespace zerod {
namespace {

// CLI11's own conversion would read 010 as octal, and let -1 wrap around.
template <typename T>
CLI::Option* AddWhole(CLI::App& app, const std::string& name, std::optional<T>& target,
                      std::type_identity_t<T> least, const std::string& help,
                      std::type_identity_t<T> most = std::numeric_limits<T>::max()) {
  const auto parse = [&target, name, least, most](const std::string& text) {
    T value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
      const std::string range = most == std::numeric_limits<T>::max()
                                    ? absl::StrCat("of at least ", least)
                                    : absl::StrCat("from ", least, " to ", most);
      throw CLI::ValidationError(name, absl::StrCat("'", text, "' is not a whole number ", range));
    }
    target = value;
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name("N");
}

double ParseNumber(const std::string& flag, const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && std::isfinite(value)) return value;
  throw CLI::ValidationError(flag, absl::StrCat("'", text, "' is not a number"));
}

template <typename Target>
void AddPrecision(CLI::App& app, const std::string& name, Target& target, const std::string& help) {
  const auto parse = [&target, name](const std::string& text) {
    const std::optional<Precision> precision = PrecisionFromName(text);
    if (!precision) throw CLI::ValidationError(name, "'" + text + "' is not fp32, bf16 or fp16");
    target = Precision{*precision};
  };
  app.add_option_function<std::string>(name, parse, help)->type_name("fp32|bf16|fp16");
}

void AddInputFlags(CLI::App& app, TrainOptions& options) {
  const CLI::Validator not_empty(
      [](const std::string& text) { return text.empty() ? "it is empty" : ""; }, "");
  const auto add = [&](const char* name, std::string& target, const char* type, const char* help) {
    app.add_option(name, target, help)->type_name(type)->required()->check(not_empty);
  };
  add("--model", options.model, "DIR|HUB_ID", "A Hugging Face model: GPT-2 or Llama");
  add("--data", options.data, "PATH", "Text, JSON Lines with input_ids, or a folder of them");
  add("--out", options.out, "DIR", "Where the model, the metrics and the logs go");
  app.add_flag("--from-scratch", options.from_scratch, "Start from random weights");
  AddWhole(app, "--seq-len", options.seq_len, 2, "Tokens in a row (default for text: 256)");
  app.add_flag("--no-shuffle", options.no_shuffle, "Take the rows in order");
  AddPrecision(app, "--export-dtype", options.export_precision, "Of the result (default: fp32)");
}

void AddTrainingFlags(CLI::App& app, TrainOptions& options) {
  ConfigFlags& flags = options.flags;
  app.add_option_function<std::string>(
         "--config", [&options](const std::string& path) { options.config = path; },
         "A DeepSpeed JSON config")
      ->type_name("FILE");
  app.add_option("--set", options.overrides, "Override a config key; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  CLI::Option* steps = AddWhole(app, "--steps", options.steps, 1, "Steps to train for");
  AddWhole(app, "--epochs", options.epochs, 1, "Passes over the data (default: 1)")
      ->excludes(steps);
  app.add_option_function<std::string>(
         "--lr", [&flags](const std::string& text) { flags.lr = ParseNumber("--lr", text); },
         "The peak learning rate")
      ->type_name("X");
  AddWhole(app, "--seed", flags.seed, 0, "For shuffling, dropout and initial weights");
  AddWhole(app, "--stage", flags.stage, 0, "The ZeRO stage", 3);
  AddPrecision(app, "--precision", flags.precision, "Of the computation");
  AddWhole(app, "--batch-size", flags.batch_size, 1, "Rows in a step, over all workers");
  AddWhole(app, "--micro-batch-size", flags.micro_batch_size, 1, "Rows that a worker runs at once");
  app.add_flag("--recompute", flags.recompute, "Recompute activations, to save memory");
  app.add_flag("--reproducible", flags.reproducible, "The same bits at any stage, on any workers");
}

void AddProcessFlags(CLI::App& app, TrainOptions& options) {
  AddWhole(app, "--workers", options.workers, 1, "Worker processes (default: 2)",
           LocalCluster::kMostWorkers);
  AddWhole(app, "--threads", options.threads, 1, "For each worker (default: cores / workers)",
           1024);
  app.add_option("--device", options.device, "Where to compute (default: auto)")
      ->type_name("auto|cpu|cuda")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}).description(""));
  const auto parse_lease = [&options](const std::string& text) {
    const double seconds = ParseNumber("--lease", text);
    if (seconds < Lease::kFewestSeconds || seconds > Lease::kMostSeconds) {
      throw CLI::ValidationError("--lease", absl::StrCat("it must be from ", Lease::kFewestSeconds,
                                                         " to ", Lease::kMostSeconds, " seconds"));
    }
    options.lease.length = absl::Seconds(seconds);
  };
  app.add_option_function<std::string>("--lease", parse_lease,
                                       "Silence after which a process is frozen (default: 15)")
      ->type_name("SECONDS");
  app.add_option("--rank-program", options.rank_program, "Run this in place of zerod-rank")
      ->type_name("PATH");
}

void AddCheckpointFlags(CLI::App& app, TrainOptions& options) {
  AddWhole(app, "--checkpoint-every", options.checkpoint_every, 1, "Steps between two saves");
  const auto parse_seconds = [&options](const std::string& text) {
    options.checkpoint_seconds = ParseNumber("--checkpoint-seconds", text);
    if (options.checkpoint_seconds >= 0) return;
    throw CLI::ValidationError("--checkpoint-seconds", "it must be 0 or more");
  };
  app.add_option_function<std::string>("--checkpoint-seconds", parse_seconds,
                                       "Most time between saves; 0: no limit (default: 600)")
      ->type_name("SECONDS");
  AddWhole(app, "--keep-checkpoints", options.keep_checkpoints, 1, "How many stay (default: 2)");
}

// A command for a running coordinator.
CLI::App& AddSteering(CLI::App& app, const std::string& name, const std::string& help,
                      SteerOptions& options) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("--coordinator", options.coordinator, "Its token is in ZEROD_TOKEN")
      ->type_name("HOST:PORT")
      ->envname(kCoordinatorVariable)
      ->required();
  command.footer(
      "For a running `zerod train`, `. OUT/state/coordinator.env` sets both, and ZEROD_JOB.");
  return command;
}

void AddJobId(CLI::App& app, SteerOptions& options) {
  app.add_option("ID", options.job_id, "The job")->type_name("")->required();
}

void AddWorkerFlags(CLI::App& app, SteerOptions& options) {
  app.add_option("--root", options.roots, "Where its jobs may read and write; repeatable")
      ->type_name("DIR")
      ->required()
      ->allow_extra_args(false);
  app.add_option("--name", options.name, "What messages call it (default: HOST-PID)");
  app.add_option("--rank-program", options.rank_program, "Run this in place of zerod-rank")
      ->type_name("PATH");
}

void AddExportFlags(CLI::App& app, ExportOptions& options) {
  app.add_option("CHECKPOINT", options.source, "A checkpoint, or a run's folder for its latest")
      ->type_name("")
      ->required();
  app.add_option("--out", options.out, "The folder to write")->type_name("DIR")->required();
  AddPrecision(app, "--export-dtype", options.precision, "Of the weights (default: fp32)");
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  zerod::StopSignals& signals = zerod::StopSignals::Install({SIGINT, SIGTERM});
  std::signal(SIGPIPE, SIG_IGN);  // A job goes on when the reader of its progress has left.

  CLI::App app("Trains a model on several workers, with ZeRO.", "zerod");
  app.set_version_flag("--version", "zerod " ZEROD_VERSION);
  app.get_formatter()->column_width(36);
  zerod::TrainOptions options{.rank_program = zerod::SiblingProgram("zerod-rank")};
  CLI::App& train =
      *app.add_subcommand("train", "Train on a coordinator and workers on this machine");
  zerod::AddInputFlags(train, options);
  zerod::AddTrainingFlags(train, options);
  zerod::AddCheckpointFlags(train, options);
  zerod::AddProcessFlags(train, options);
  zerod::SteerOptions steering;
  CLI::App& save = zerod::AddSteering(app, "save", "Save a running job's checkpoint", steering);
  zerod::AddJobId(save, steering);
  CLI::App& resize = zerod::AddSteering(app, "resize", "Change a running job's workers", steering);
  zerod::AddJobId(resize, steering);
  zerod::AddWhole(resize, "N", steering.workers, 1, "Workers", zerod::LocalCluster::kMostWorkers)
      ->type_name("")
      ->required();
  CLI::App& worker = zerod::AddSteering(app, "worker", "Join a coordinator as a worker", steering);
  zerod::AddWorkerFlags(worker, steering);
  zerod::ExportOptions export_options;
  CLI::App& exporting =
      *app.add_subcommand("export", "Turn a checkpoint into a Hugging Face folder");
  zerod::AddExportFlags(exporting, export_options);
  app.require_subcommand(0, 1);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command, such as train,");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    // A misspelt flag also leaves a required one missing, and is the more useful of the two to
    // name.
    const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
    absl::FPrintF(stderr, "zerod: %s. See `zerod %s--help`.\n",
                  unknown.empty() ? error.what() : "unknown argument '" + unknown[0] + "'",
                  app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ");
    return zerod::kExitBadInput;
  }
  if (save) return zerod::Save(steering);
  if (resize) return zerod::Resize(steering);
  if (worker) return zerod::BecomeWorker(steering);
  if (exporting) return zerod::Export(export_options, signals);
  return zerod::Train(options, signals);
}
