#include "job/prepare/train_flags.h"

#include <string_view>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "host/flags/flag_types.h"

namespace zerod {
namespace {

void AddModelFlags(CLI::App& app, TrainOptions& options) {
  AddText(app, "--model", options.model, "DIR|HUB_ID", "A Hugging Face model, or a registered name")
      ->required();
  app.add_flag("--from-scratch", options.from_scratch, "Start from random weights");
}

CLI::Option* AddPath(CLI::App& app, const std::string& name, std::optional<std::string>& target,
                     const std::string& type, const std::string& help) {
  return AddValue(app, name, type, help, [&target](const std::string& path) { target = path; });
}

DataFormat ParseDataFormat(const std::string& text) {
  static constexpr std::pair<std::string_view, DataFormat> kFormats[] = {
      {"text", DataFormat::kText}, {"json", DataFormat::kJson}, {"jsonl", DataFormat::kJson},
      {"csv", DataFormat::kCsv},   {"tsv", DataFormat::kTsv},   {"parquet", DataFormat::kParquet}};
  for (const auto& [name, format] : kFormats) {
    if (text == name) return format;
  }
  throw CLI::ValidationError("--data-format",
                             "'" + text + "' is not text, json, csv, tsv or parquet");
}

void AddDataFlags(CLI::App& app, TrainOptions& options) {
  AddText(app, "--data", options.data, "PATH",
          "Text, JSON, CSV or Parquet: a file, a folder or a quoted glob")
      ->required();
  AddWhole(app, "--seq-len", options.seq_len, 2,
           "Tokens in a row (default: 1024; text files: 256)");
  app.add_flag("--no-shuffle", options.no_shuffle, "Take the rows in order");
  app.add_flag("--no-packing", options.no_packing, "Give each example a row of its own");
  CLI::Option* eval =
      AddPath(app, "--eval-data", options.eval_data, "PATH", "Held-out data, like --data");
  AddWhole(app, "--eval-every", options.eval_every, 1,
           "Steps between evaluations (default: a tenth)")
      ->needs(eval);
  AddPath(app, "--chat-template", options.chat_template, "FILE", "Jinja, in place of the model's");
  AddValue(app, "--data-format", "FORMAT", "text, json, csv, tsv or parquet (default: by name)",
           [&options](const std::string& text) { options.data_format = ParseDataFormat(text); });
  for (const std::string_view part : kColumnParts) {
    AddValue(
        app, absl::StrCat("--", part, "-column"), "NAME",
        absl::StrCat("The column to read as '", part, "'"),
        [&options, part](const std::string& name) { options.columns[std::string(part)] = name; });
  }
}

void AddTrainingFlags(CLI::App& app, TrainOptions& options) {
  ConfigFlags& flags = options.flags;
  AddValue(app, "--config", "FILE", "A DeepSpeed JSON config",
           [&options](const std::string& path) { options.config = path; });
  app.add_option("--set", options.overrides, "Override a config key; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  CLI::Option* steps = AddWhole(app, "--steps", options.steps, 1, "Steps to train for");
  AddWhole(app, "--epochs", options.epochs, 1, "Passes over the data (default: 1)")
      ->excludes(steps);
  AddNumber(app, "--lr", flags.lr, "The peak learning rate");
  AddWhole(app, "--warmup-steps", flags.warmup_steps, 0, "Steps in which the rate rises to it");
  AddNumber(app, "--weight-decay", flags.weight_decay, "Of all but biases and norms (default: 0)");
  AddWhole(app, "--seed", flags.seed, 0, "For shuffling, dropout and initial weights");
  AddWhole(app, "--stage", flags.stage, 0, "The ZeRO stage", 3);
  AddPrecision(app, "--precision", flags.precision, "Of the computation");
  AddWhole(app, "--batch-size", flags.batch_size, 1, "Rows in a step, over all workers");
  AddWhole(app, "--micro-batch-size", flags.micro_batch_size, 1, "Rows that a worker runs at once");
  app.add_flag("--recompute", flags.recompute, "Recompute activations, to save memory");
  app.add_flag("--offload", flags.offload, "Keep what the stage shards in host memory");
  AddNumber(app, "--worker-memory", flags.worker_memory_gib,
            "What a worker has (default: its share of this machine)")
      ->type_name("GIB");
  app.add_flag("--reproducible", flags.reproducible, "The same bits at any stage, on any workers");
}

void AddLoraFlags(CLI::App& app, ConfigFlags& flags) {
  AddWhole(app, "--lora-rank", flags.lora_rank, 0, "Train only LoRA adapters, of this rank");
  AddNumber(app, "--lora-alpha", flags.lora_alpha,
            "Their scale is alpha / rank (default: 2 * rank)");
  AddNumber(app, "--lora-dropout", flags.lora_dropout, "On their inputs (default: 0)");
  AddValue(app, "--lora-targets", "NAME,NAME", "Layers to adapt (default: PEFT's), or all-linear",
           [&flags](const std::string& names) { flags.lora_targets = names; });
}

void AddOutputFlags(CLI::App& app, TrainOptions& options) {
  AddText(app, "--out", options.out, "DIR", "Where the model, the metrics and the logs go")
      ->required();
  AddPrecision(app, "--export-dtype", options.export_precision, "Of the result (default: fp32)");
  AddWhole(app, "--checkpoint-every", options.checkpoint_every, 1, "Steps between two saves");
  AddSeconds(app, "--checkpoint-seconds", options.checkpoint_seconds,
             "Most time between saves; 0: no limit (default: 600)");
  AddWhole(app, "--keep-checkpoints", options.keep_checkpoints, 1, "How many stay (default: 2)");
  AddPath(app, "--trace", options.trace, "FILE", "Write a timeline of the steps, for Perfetto");
}

void AddWorkerFlags(CLI::App& app, TrainOptions& options) {
  AddWhole(app, "--workers", options.workers, 1, "Worker processes (default: one a GPU, or 2)");
  AddWhole(app, "--threads", options.threads, 1, "For each worker (default: cores / workers)",
           1024);
  AddText(app, "--device", options.device, "auto|cpu|cuda", "Where to compute (default: auto)")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}).description(""));
}

}  // namespace

void AddJobFlags(CLI::App& app, TrainOptions& options) {
  AddModelFlags(app, options);
  AddDataFlags(app, options);
  AddOutputFlags(app, options);
  AddTrainingFlags(app, options);
  AddLoraFlags(app, options.flags);
  AddWorkerFlags(app, options);
}

absl::StatusOr<TrainOptions> ParseJobFlags(const std::vector<std::string>& words) {
  TrainOptions options;
  CLI::App app;
  app.set_help_flag();
  AddJobFlags(app, options);
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(DescribeParseError(app, error));
  }
  return options;
}

}  // namespace zerod
