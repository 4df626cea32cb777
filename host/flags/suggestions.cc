#include "host/flags/suggestions.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/edit_distance.h"

namespace zerod {
namespace {

constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"adapter", "lora-model-dir adapter-name-or-path"},
    {"add-tokens", "tokens additional-special-tokens"},
    {"batch-size, in rows over all workers", "gradient-accumulation-steps train-batch-size"},
    {"checkpoint-every", "save-steps"},
    {"config", "deepspeed deepspeed-config"},
    {"data", "dataset dataset-name datasets train-file data-path"},
    {"epochs", "num-train-epochs num-epochs"},
    {"eval-data", "validation-file test-datasets"},
    {"eval-every", "eval-steps eval-strategy evaluation-strategy"},
    {"eval-fraction", "val-set-size validation-split-percentage"},
    {"eval-split", "dataset-test-split"},
    {"keep-best", "load-best-model-at-end"},
    {"keep-checkpoints", "save-total-limit"},
    {"lora-modules-to-save", "modules-to-save"},
    {"lora-rank", "lora-r use-peft"},
    {"lora-targets all-linear", "lora-target-linear"},
    {"lora-targets", "lora-target-modules target-modules"},
    {"lr", "learning-rate"},
    {"micro-batch-size", "per-device-train-batch-size per-device-eval-batch-size"},
    {"model", "model-name-or-path base-model model-name"},
    {"no-packing, which turns it off", "packing sample-packing"},
    {"out", "output-dir"},
    {"out, whose job is resumed", "resume-from-checkpoint"},
    {"patience", "early-stopping-patience"},
    {"precision", "bf16 fp16 dtype torch-dtype"},
    {"recompute", "gradient-checkpointing"},
    {"revision", "model-revision"},
    {"schedule", "lr-scheduler-type lr-scheduler"},
    {"seq-len", "max-length max-seq-length sequence-len block-size"},
    {"set gradient_clipping=X", "max-grad-norm"},
    {"set optimizer.type=NAME", "optim optimizer"},
    {"set wandb.enabled=true, or mlflow.enabled=true", "report-to wandb-project use-mlflow"},
    {"split", "dataset-train-split"},
    {"steps", "max-steps"},
    {"text-column", "dataset-text-field"},
    {"workers", "nproc-per-node num-gpus num-processes"}};

// The start of a name, or a name with more after it, is near too.
std::string SuggestNearest(const std::vector<std::string>& names, std::string_view wrong,
                           std::string_view dashes) {
  const size_t limit = std::clamp<size_t>(wrong.size() / 2, 1, 3);
  size_t least = limit + 1;
  std::string suggestion;
  for (const std::string& name : names) {
    const bool extends = std::min(name.size(), wrong.size()) >= 4 &&
                         (name.starts_with(wrong) || wrong.starts_with(name));
    size_t distance = std::min(EditDistance(wrong, name, limit), extends ? limit : limit + 1);
    if (std::ranges::is_permutation(name, wrong)) distance = std::min<size_t>(distance, 1);
    if (distance >= least) continue;
    least = distance;
    suggestion = absl::StrCat(": did you mean ", dashes, name, "?");
  }
  return suggestion;
}

}  // namespace

std::string SuggestCommand(const CLI::App& app, std::string_view wrong) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands(/*filter=*/{}))
    names.push_back(command->get_name());
  return SuggestNearest(names, wrong, "");
}

std::string SuggestFlag(const CLI::App& app, std::string_view wrong, std::string_view dashes) {
  wrong = wrong.substr(0, wrong.find('='));
  wrong.remove_prefix(std::min(wrong.find_first_not_of('-'), wrong.size()));
  const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(wrong), {{"_", "-"}});
  for (const auto& [ours, theirs] : kOtherNames) {
    const std::vector<std::string_view> others = absl::StrSplit(theirs, ' ');
    const std::string flag = absl::StrCat("--", ours.substr(0, ours.find_first_of(" ,")));
    if (std::ranges::count(others, name) > 0 && app.get_option_no_throw(flag) != nullptr) {
      return absl::StrCat(": here that is ", dashes, ours);
    }
  }
  std::vector<std::string> names;
  for (const CLI::Option* flag : app.get_options()) {
    if (!flag->get_group().empty())
      std::ranges::copy(flag->get_lnames(), std::back_inserter(names));
  }
  return SuggestNearest(names, name, dashes);
}

}  // namespace zerod
