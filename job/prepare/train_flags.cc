#include "job/prepare/train_flags.h"

#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "host/flags/flag_types.h"

namespace zerod {
namespace {

// The flags of these two groups of --help are short for keys of the config.
constexpr char kConfigGroup[] = "Optimizer, precision and ZeRO";
constexpr char kLoraGroup[] = "LoRA";

void BeginGroup(CLI::App& app, const std::string& title) { app.option_defaults()->group(title); }

CLI::Option* AddChoice(CLI::App& app, const std::string& name, const std::string& choices,
                       const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  const std::vector<std::string> members = absl::StrSplit(choices, '|');
  return AddValue(app, name, choices, help, take)->check(CLI::IsMember(members).description(""));
}

std::vector<std::string> SplitList(const std::string& flag, const std::string& text) {
  std::vector<std::string> items = absl::StrSplit(text, ',');
  for (std::string& item : items) {
    absl::StripAsciiWhitespace(&item);
    if (item.empty()) throw CLI::ValidationError(flag, "'" + text + "' has an empty item");
  }
  return items;
}

void AddModelFlags(CLI::App& app, TrainOptions& options) {
  BeginGroup(app, "Model");
  AddText(app, "--model", options.model, "DIR|HUB_ID",
          "A Hugging Face model or PEFT adapter, as a folder or a hub id; or a name that the rank "
          "program has "
          "registered")
      ->required();
  AddValue(app, "--revision", "REV", "Branch, tag or commit of a hub model (default: main)",
           [&options](const std::string& revision) { options.revision = revision; });
  AddText(app, "--adapter", options.adapter, "DIR|HUB_ID",
          "PEFT adapter of that model to start from");
  AddChoice(app, "--implementation", "auto|native|transformers",
            "Whose code runs the model (default: auto, which is zerod's if it is built in)",
            [&options](const std::string& name) {
              using enum TrainOptions::Implementation;
              options.implementation = name == "auto"     ? kAuto
                                       : name == "native" ? kNative
                                                          : kTransformers;
            });
  app.add_flag("--trust-remote-code", options.trust_remote_code,
               "Run Python code that comes with the model");
}

void AddModelChanges(CLI::App& app, TrainOptions& options) {
  app.add_flag("--from-scratch", options.from_scratch,
               "Start from random weights; only the model's config and tokenizer are used")
      ->excludes("--adapter");
  AddValue(app, "--add-tokens", "TOKEN,TOKEN",
           "New special tokens for the tokenizer and the embedding",
           [&options](const std::string& text) {
             options.add_tokens = SplitList("--add-tokens", text);
           });
}

CLI::Option* AddPath(CLI::App& app, const std::string& name, std::optional<std::string>& target,
                     const std::string& type, const std::string& help) {
  return AddValue(app, name, type, help, [&target](const std::string& path) { target = path; });
}

DataFormat ParseDataFormat(const std::string& text) {
  static constexpr std::pair<std::string_view, DataFormat> kFormats[] = {
      {"text", DataFormat::kText},    {"json", DataFormat::kJson},
      {"jsonl", DataFormat::kJson},   {"csv", DataFormat::kCsv},
      {"tsv", DataFormat::kTsv},      {"parquet", DataFormat::kParquet},
      {"arrow", DataFormat::kParquet}};
  for (const auto& [name, format] : kFormats) {
    if (text == name) return format;
  }
  throw CLI::ValidationError("--data-format",
                             "'" + text + "' is not text, json, csv, tsv, parquet or arrow");
}

void AddDataFlags(CLI::App& app, TrainOptions& options) {
  BeginGroup(app, "Data");
  const auto take_data = [&options](const std::vector<std::string>& paths) {
    if (std::ranges::count(paths, "") > 0) throw CLI::ValidationError("--data", "it is empty");
    options.data = paths[0];
    options.more_data.assign(paths.begin() + 1, paths.end());
  };
  app.add_option_function<std::vector<std::string>>(
         "--data", take_data,
         "Text, JSON, CSV, Parquet or Arrow: a file, a folder or a quoted glob; repeatable")
      ->type_name("PATH")
      ->allow_extra_args(false)
      ->required();
  AddText(app, "--split", options.split, "NAME",
          options.only_evaluates ? "Split of --data to read (default: validation, or else test)"
                                 : "Split of --data to train on, such as train_sft or en/train; "
                                   "A,B joins two (default: train)");
  AddWhole(app, "--seq-len", options.seq_len, 2,
           "Sequence length: tokens in each row of a batch (default: 1024, or 256 for text files)");
  app.add_flag("--no-packing", options.no_packing,
               "Give each example its own row, instead of packing several into one");
  AddPath(app, "--chat-template", options.chat_template, "FILE",
          "Jinja chat template to use instead of the model's");
  AddText(app, "--chat-template-kwargs", options.template_kwargs, "JSON",
          R"(Variables for the chat template, such as '{"enable_thinking": false}')");
  AddValue(
      app, "--data-format", "FORMAT",
      "Format of the data: text, json, csv, tsv, parquet or arrow (default: from the file names)",
      [&options](const std::string& text) { options.data_format = ParseDataFormat(text); });
  for (const std::string_view part : kColumnParts) {
    AddValue(
        app, absl::StrCat("--", part, "-column"), "NAME",
        absl::StrCat("Column of the data to read as '", part, "'"),
        [&options, part](const std::string& name) { options.columns[std::string(part)] = name; });
  }
}

void AddOrderFlags(CLI::App& app, TrainOptions& options) {
  AddValue(app, "--data-weights", "X,X", "Each --data's share of the rows (default: by its size)",
           [&options](const std::string& text) {
             for (const std::string& item : SplitList("--data-weights", text)) {
               options.data_weights.push_back(ParseNumber("--data-weights", item));
             }
           });
  app.add_flag("--no-shuffle", options.no_shuffle, "Train on the rows in their original order");
  BeginGroup(app, "Length of the run");
  CLI::Option* steps = AddWhole(app, "--steps", options.steps, 1,
                                "Optimizer steps to train for, instead of --epochs");
  AddNumber(app, "--epochs", options.epochs, "Passes over the data, such as 3 or 0.5 (default: 1)")
      ->excludes(steps);
}

void AddEvaluationFlags(CLI::App& app, TrainOptions& options) {
  BeginGroup(app, "Evaluation");
  CLI::Option* eval = AddPath(app, "--eval-data", options.eval_data, "PATH",
                              "Held-out data to evaluate on, given like --data");
  AddText(app, "--eval-split", options.eval_split, "NAME",
          "Split of --eval-data to evaluate on (default: validation, or else test)")
      ->needs(eval);
  AddNumber(app, "--eval-fraction", options.eval_fraction,
            "Hold out this part of --data to evaluate on, such as 0.05")
      ->excludes(eval);
  AddWhole(app, "--eval-every", options.eval_every, 1,
           "Steps between evaluations (default: a tenth of the run)");
  app.add_flag("--keep-best", options.keep_best,
               "End with the weights of the least evaluation loss");
  AddWhole(app, "--patience", options.patience, 1,
           "Stop after N evaluations in a row that are no better, and keep the best");
}

void AddComputeFlags(CLI::App& app, ConfigFlags& flags) {
  AddPrecision(app, "--precision", flags.precision,
               "Precision to compute in (default: bf16 where it is fast, else fp32)");
  AddWhole(app, "--micro-batch-size", flags.micro_batch_size, 1,
           "Rows in one pass of one worker through the model (default: chosen to fit)");
  AddWhole(app, "--stage", flags.stage, 0,
           "ZeRO stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, 3 also the "
           "weights (default: 2, or 3 if that does not fit)",
           3);
  AddNumber(app, "--worker-memory", flags.worker_memory_gib,
            "Memory that each worker may use, which the job must fit in (default: its share of the "
            "GPU or the machine)")
      ->type_name("GIB");
}

void AddTrainingFlags(CLI::App& app, TrainOptions& options) {
  BeginGroup(app, kConfigGroup);
  ConfigFlags& flags = options.flags;
  AddValue(app, "--config", "FILE",
           "DeepSpeed JSON config, as a file or as text (default: zerod's own settings)",
           [&options](const std::string& path) { options.config = path; });
  app.add_option("--set", options.overrides,
                 "Override one config key, such as optimizer.params.eps=1e-6; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  AddNumber(app, "--lr", flags.lr,
            "Peak learning rate (default: 5e-5; 2e-4 with LoRA; 6e-4 from scratch)");
  AddChoice(app, "--schedule", "linear|cosine|constant|wsd",
            "How the learning rate falls after the warm-up (default: in a line, to a tenth)",
            [&flags](const std::string& name) { flags.schedule = name; });
  CLI::Option* warmup =
      AddWhole(app, "--warmup-steps", flags.warmup_steps, 0,
               "Steps over which the learning rate rises to its peak (default: 5% of the run)");
  AddNumber(app, "--warmup-ratio", flags.warmup_ratio, "The same, as a part of the run")
      ->excludes(warmup);
  AddNumber(app, "--weight-decay", flags.weight_decay,
            "Weight decay, for all weights except biases and norms (default: 0)");
  AddWhole(app, "--seed", flags.seed, 0,
           "Random seed for shuffling, dropout and initial weights (default: 42)");
  AddWhole(app, "--batch-size", flags.batch_size, 1,
           "Rows in each optimizer step, over all workers (default: 8)");
  AddComputeFlags(app, flags);
  app.add_flag(
      "--recompute", flags.recompute,
      "Recompute activations in the backward pass, to save memory (gradient checkpointing)");
  app.add_flag("--offload", flags.offload,
               "Keep the optimizer state in host memory, and at stage 3 the weights too");
  AddPath(app, "--nvme-path", flags.nvme_path, "DIR",
          "The same, on the disk of this folder, with the gradients too");
  app.add_flag("--reproducible", flags.reproducible,
               "Give bit-identical weights at any stage and on any number of workers");
}

void AddQuantizeFlag(CLI::App& app, ConfigFlags& flags) {
  AddChoice(app, "--quantize", "none|nf4",
            "Hold the frozen base in 4 bits, as in QLoRA (default: as it was saved)",
            [&flags](const std::string& format) { flags.quantize = format; });
}

void AddLoraFlags(CLI::App& app, ConfigFlags& flags) {
  BeginGroup(app, kLoraGroup);
  AddWhole(app, "--lora-rank", flags.lora_rank, 0,
           "Train only LoRA adapters, of this rank (default: train all weights)");
  AddNumber(app, "--lora-alpha", flags.lora_alpha,
            "LoRA alpha: adapters are scaled by alpha / rank (default: 2 * rank)");
  AddNumber(app, "--lora-dropout", flags.lora_dropout,
            "Dropout on the inputs of the LoRA adapters (default: 0)");
  AddValue(app, "--lora-targets", "NAME,NAME",
           "Layers that get LoRA adapters, or all-linear (default: as in PEFT)",
           [&flags](const std::string& names) { flags.lora_targets = names; });
  AddValue(app, "--lora-modules-to-save", "NAME,NAME",
           "Modules that are trained in full, such as embed_tokens,lm_head",
           [&flags](const std::string& names) { flags.lora_modules_to_save = names; });
  AddQuantizeFlag(app, flags);
}

void AddOutputFlags(CLI::App& app, TrainOptions& options) {
  BeginGroup(app, "Output");
  AddText(
      app, "--out", options.out, "DIR",
      "Folder for the model, checkpoints, metrics and logs. A job that is already there is resumed")
      ->required();
  app.add_flag("--no-merge", options.no_merge,
               "With LoRA, write only the adapter and no merged model");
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
  BeginGroup(app, "Workers");
  AddWhole(app, "--workers", options.workers, 1,
           "Number of workers (default: one for each GPU, or 2 on CPUs)");
  AddWhole(app, "--threads", options.threads, 1,
           "CPU threads for each worker (default: cores / workers)", 1024);
  AddChoice(app, "--device", "auto|cpu|cuda", "Kind of device (default: auto, which prefers GPUs)",
            [&options](const std::string& name) { options.device = name; });
}

void AddFaultFlags(CLI::App& app, TrainOptions& options) {
  AddValue(
      app, "--replicate-every", "N|auto|off",
      "Steps between two copies of the state in the workers' memory (default: auto, which spends "
      "up to 3% of the time on them)",
      [&options](const std::string& text) {
        int64_t& steps = options.replicate_every = text == "off" ? kReplicateOff : kReplicateAuto;
        if (text == "auto" || text == "off" || (absl::SimpleAtoi(text, &steps) && steps > 0))
          return;
        throw CLI::ValidationError(
            "--replicate-every", "'" + text + "' is not auto, off or a whole number of at least 1");
      });
  AddWhole(
      app, "--stall-seconds", options.stall_seconds, 0,
      "Replace the ranks when a step has stood still for so long; 0 turns that off (default: 600)",
      1'000'000);
}

std::vector<TrainOptions::Given> ListGiven(const CLI::App& app) {
  std::vector<TrainOptions::Given> given;
  for (const CLI::Option* flag : app.get_options()) {
    const std::string& group = flag->get_group();
    if (flag->count() == 0 || group.empty() || group == kConfigGroup || group == kLoraGroup)
      continue;
    const bool has_value = flag->get_items_expected_max() > 0;
    if (!has_value && !flag->as<bool>()) continue;
    given.push_back(
        {flag->get_single_name(), has_value ? flag->get_type_name() : "", flag->results()});
  }
  return given;
}

}  // namespace

void AddJobFlags(CLI::App& app, TrainOptions& options) {
  AddModelFlags(app, options);
  AddModelChanges(app, options);
  AddDataFlags(app, options);
  AddOrderFlags(app, options);
  AddOutputFlags(app, options);
  AddEvaluationFlags(app, options);
  AddTrainingFlags(app, options);
  AddLoraFlags(app, options.flags);
  AddWorkerFlags(app, options);
  AddFaultFlags(app, options);
  app.add_option("--recorded", options.recorded)->group("");
  app.callback([&app, &options] { options.given = ListGiven(app); });
}

void AddEvalFlags(CLI::App& app, TrainOptions& options) {
  options.only_evaluates = true;
  AddModelFlags(app, options);
  AddDataFlags(app, options);
  AddWorkerFlags(app, options);
  AddComputeFlags(app, options.flags);
  AddQuantizeFlag(app, options.flags);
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
