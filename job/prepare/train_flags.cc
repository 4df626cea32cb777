#include "job/prepare/train_flags.h"

#include <string_view>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "host/flags/flag_types.h"

namespace zerod {
namespace {

void AddModelFlags(CLI::App& app, TrainOptions& options) {
  AddText(app, "--model", options.model, "DIR|HUB_ID",
          "Model to train: a Hugging Face folder or hub id, or a name that the rank program has "
          "registered")
      ->required();
  AddValue(app, "--revision", "REV", "Branch, tag or commit of a hub model (default: main)",
           [&options](const std::string& revision) { options.revision = revision; });
  app.add_flag("--from-scratch", options.from_scratch,
               "Start from random weights; only the model's config and tokenizer are used");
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
          "Training data in text, JSON, CSV or Parquet: a file, a folder or a quoted glob")
      ->required();
  AddText(
      app, "--split", options.split, "NAME",
      "Split of --data to train on, such as train_sft or en/train; A,B joins two (default: train)");
  AddWhole(app, "--seq-len", options.seq_len, 2,
           "Sequence length: tokens in each row of a batch (default: 1024, or 256 for text files)");
  app.add_flag("--no-shuffle", options.no_shuffle, "Train on the rows in their original order");
  app.add_flag("--no-packing", options.no_packing,
               "Give each example its own row, instead of packing several into one");
  CLI::Option* eval = AddPath(app, "--eval-data", options.eval_data, "PATH",
                              "Held-out data to evaluate on, given like --data");
  AddText(app, "--eval-split", options.eval_split, "NAME",
          "Split of --eval-data to evaluate on (default: validation, or else test)")
      ->needs(eval);
  AddWhole(app, "--eval-every", options.eval_every, 1,
           "Steps between evaluations (default: a tenth of the run)")
      ->needs(eval);
  AddPath(app, "--chat-template", options.chat_template, "FILE",
          "Jinja chat template to use instead of the model's");
  AddText(app, "--chat-template-kwargs", options.template_kwargs, "JSON",
          R"(Variables for the chat template, such as '{"enable_thinking": false}')");
  AddValue(app, "--data-format", "FORMAT",
           "Format of the data: text, json, csv, tsv or parquet (default: from the file names)",
           [&options](const std::string& text) { options.data_format = ParseDataFormat(text); });
  for (const std::string_view part : kColumnParts) {
    AddValue(
        app, absl::StrCat("--", part, "-column"), "NAME",
        absl::StrCat("Column of the data to read as '", part, "'"),
        [&options, part](const std::string& name) { options.columns[std::string(part)] = name; });
  }
}

void AddTrainingFlags(CLI::App& app, TrainOptions& options) {
  ConfigFlags& flags = options.flags;
  AddValue(app, "--config", "FILE", "DeepSpeed JSON config (default: zerod's own settings)",
           [&options](const std::string& path) { options.config = path; });
  app.add_option("--set", options.overrides,
                 "Override one config key, such as optimizer.params.eps=1e-6; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  CLI::Option* steps = AddWhole(app, "--steps", options.steps, 1,
                                "Optimizer steps to train for, instead of --epochs");
  AddWhole(app, "--epochs", options.epochs, 1, "Passes over the data (default: 1)")
      ->excludes(steps);
  AddNumber(app, "--lr", flags.lr, "Peak learning rate");
  AddWhole(app, "--warmup-steps", flags.warmup_steps, 0,
           "Steps over which the learning rate rises to its peak");
  AddNumber(app, "--weight-decay", flags.weight_decay,
            "Weight decay, for all weights except biases and norms (default: 0)");
  AddWhole(app, "--seed", flags.seed, 0,
           "Random seed for shuffling, dropout and initial weights (default: 42)");
  AddWhole(app, "--stage", flags.stage, 0,
           "ZeRO stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, 3 also the "
           "weights",
           3);
  AddPrecision(app, "--precision", flags.precision, "Precision to compute in");
  AddWhole(app, "--batch-size", flags.batch_size, 1,
           "Rows in each optimizer step, over all workers");
  AddWhole(app, "--micro-batch-size", flags.micro_batch_size, 1,
           "Rows in one forward and backward pass on one device");
  app.add_flag(
      "--recompute", flags.recompute,
      "Recompute activations in the backward pass, to save memory (gradient checkpointing)");
  app.add_flag("--offload", flags.offload,
               "Keep the optimizer state in host memory, and at stage 3 the weights too");
  AddNumber(app, "--worker-memory", flags.worker_memory_gib,
            "Memory that each worker may use, which the job must fit in (default: its share of the "
            "GPU or the machine)")
      ->type_name("GIB");
  app.add_flag("--reproducible", flags.reproducible,
               "Give bit-identical weights at any stage and on any number of workers");
}

void AddLoraFlags(CLI::App& app, ConfigFlags& flags) {
  AddWhole(app, "--lora-rank", flags.lora_rank, 0, "Train only LoRA adapters, of this rank");
  AddNumber(app, "--lora-alpha", flags.lora_alpha,
            "LoRA alpha: adapters are scaled by alpha / rank (default: 2 * rank)");
  AddNumber(app, "--lora-dropout", flags.lora_dropout,
            "Dropout on the inputs of the LoRA adapters (default: 0)");
  AddValue(app, "--lora-targets", "NAME,NAME",
           "Layers that get LoRA adapters, or all-linear (default: as in PEFT)",
           [&flags](const std::string& names) { flags.lora_targets = names; });
}

void AddOutputFlags(CLI::App& app, TrainOptions& options) {
  AddText(
      app, "--out", options.out, "DIR",
      "Folder for the model, checkpoints, metrics and logs. A job that is already there is resumed")
      ->required();
  AddPrecision(app, "--export-dtype", options.export_precision,
               "Precision of the exported weights (default: fp32)");
  AddWhole(app, "--checkpoint-every", options.checkpoint_every, 1,
           "Also save a checkpoint every N steps");
  AddSeconds(app, "--checkpoint-seconds", options.checkpoint_seconds,
             "Save a checkpoint this long after the last one; 0 turns that off (default: 600)");
  AddWhole(app, "--keep-checkpoints", options.keep_checkpoints, 1,
           "How many of the newest checkpoints to keep (default: 2)");
  AddPath(app, "--trace", options.trace, "FILE",
          "Write a timeline of the steps to this file, for viewing in Perfetto");
}

void AddWorkerFlags(CLI::App& app, TrainOptions& options) {
  AddWhole(app, "--workers", options.workers, 1,
           "Number of workers to train on (default: one for each GPU, or 2 on CPUs)");
  AddWhole(app, "--threads", options.threads, 1,
           "CPU threads for each worker (default: cores / workers)", 1024);
  AddText(app, "--device", options.device, "auto|cpu|cuda",
          "Kind of device to train on (default: auto, which prefers GPUs)")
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
