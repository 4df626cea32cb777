#include "job/prepare/job_model.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "models/hf/added_tokens.h"
#include "models/hf/folder_layout.h"
#include "models/hf/hub.h"
#include "models/hf/model_folder.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using enum TrainOptions::Implementation;

using SmallFiles = std::map<std::string, std::string>;

// As in transformers, an adapter in --model is applied to the weights beside it, if there are any.
absl::Status FindFolders(const TrainOptions& options, const fs::path& known, FoundModel& model,
                         Observer& observer) {
  ZEROD_ASSIGN_OR_RETURN(model.dir, model.base.Locate(known, /*with_weights=*/false, observer));
  const bool holds_adapter = !options.from_scratch && IsFile(model.dir / kAdapterConfigFile);
  if (!options.adapter.empty()) {
    if (holds_adapter) {
      return absl::InvalidArgumentError(
          absl::StrCat("--model ", options.model,
                       " holds an adapter already. With --adapter, give --model its base model"));
    }
    if (!IsDirectory(options.adapter) && !IsHubId(options.adapter)) {
      return absl::InvalidArgumentError(
          absl::StrCat("--adapter: there is no folder '", options.adapter, "'"));
    }
    const absl::StatusOr<fs::path> dir =
        ModelName{options.adapter}.Locate("", /*with_weights=*/false, observer);
    if (!dir.ok())
      return {dir.status().code(), absl::StrCat("--adapter: ", dir.status().message())};
    ZEROD_ASSIGN_OR_RETURN(model.adapter, PeftAdapter::Open(*dir));
  }
  if (!holds_adapter) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const PeftAdapter adapter, PeftAdapter::Open(model.dir));
  model.adapter = adapter;
  if (IsFile(model.dir / kConfigFile) &&
      (HubSnapshot::At(model.dir) || ListWeightFiles(model.dir).ok())) {
    return absl::OkStatus();
  }
  model.base = {adapter.base};
  if (!adapter.base_revision.empty() && !IsDirectory(adapter.base))
    model.base.revision = adapter.base_revision;
  const absl::StatusOr<fs::path> base =
      adapter.base.empty() ? absl::InvalidArgumentError("it names none")
                           : model.base.Locate(known, /*with_weights=*/false, observer);
  if (base.ok()) model.dir = *base;
  return {base.status().code(),
          absl::StrCat(
              "--model ", options.model, " is an adapter, whose base model is not to be had (",
              base.status().message(), "). Give that as --model, and the adapter as --adapter")};
}

// Only transformers reads a model's own code, and some kinds of vocabulary. It names what it lacks.
void FetchRareFiles(const TrainOptions& options, const FoundModel& model) {
  const std::optional<HubSnapshot> snapshot = HubSnapshot::At(model.dir);
  if (!snapshot || !model.transformers) return;
  if (options.trust_remote_code ||
      (!HasTokenizer(ListModelFiles(model.dir)) && !ReadModelSpec(model.dir).ok())) {
    model.transformers->Call("fetch", {{"folder", model.dir}, {"name", snapshot->id}})
        .IgnoreError();
  }
}

// Unimplemented if only transformers can run it.
absl::Status ReadBuiltIn(const TrainOptions& options, FoundModel& model) {
  ZEROD_ASSIGN_OR_RETURN(model.stored, ReadModelSpec(model.dir));
  if (options.trust_remote_code &&
      absl::StrContains(model.files[std::string(kConfigFile)], "auto_map")) {
    return absl::UnimplementedError("--trust-remote-code asks for the model's own code");
  }
  // Those of a hub's model may not be here yet, and the plan then errs on the safe side.
  if (const auto weights = ModelWeights::Open(model.dir, model.stored); weights.ok()) {
    model.stored.has_16_bit_weights =
        !options.from_scratch &&
        weights->precision().value_or(Precision::kFp32) != Precision::kFp32;
  }
  if (!model.adapter) return absl::OkStatus();
  PeftAdapter adapter = *model.adapter;
  ZEROD_RETURN_IF_ERROR(adapter.Match(model.stored));
  if (!adapter.beyond_native.empty()) {
    return absl::UnimplementedError("only PEFT can apply an adapter that " + adapter.beyond_native);
  }
  model.adapter = std::move(adapter);
  return absl::OkStatus();
}

absl::Status ChooseImplementation(const TrainOptions& options, FoundModel& model,
                                  Observer& observer) {
  // A folder with no config gets zerod's own words.
  if (options.implementation != kTransformers || !IsFile(model.dir / kConfigFile)) {
    absl::Status built_in = ReadBuiltIn(options, model);
    if (!absl::IsUnimplemented(built_in)) return built_in;
    if (!model.transformers) {
      return absl::InvalidArgumentError(
          absl::StrCat(built_in.message(), ". Leave out --implementation native"));
    }
    model.why_transformers = built_in.message();
  }
  observer.Doing("Asking transformers about the model");
  const absl::StatusOr<ModelSpec> described = model.transformers->Describe(model.dir);
  observer.Doing("");
  if (!described.ok()) {
    return {described.status().code(),
            absl::StrCat(model.why_transformers, model.why_transformers.empty() ? "" : ". ",
                         "transformers cannot run the model: ", described.status().message())};
  }
  model.stored = *described;
  return model.adapter ? model.adapter->Match(model.stored) : absl::OkStatus();
}

absl::Status TakeTokens(const TrainOptions& options, FoundModel& model) {
  ModelSpec& spec = model.spec = model.stored;
  if (model.adapter) {
    spec.vocab = model.adapter->vocab;
    spec.trained_tokens = model.adapter->trained_tokens;
  }
  // An adapter's own tokenizer and template are the ones that it was trained with.
  if (model.adapter && model.adapter->dir != model.dir &&
      HasTokenizer(ListModelFiles(model.adapter->dir))) {
    ZEROD_ASSIGN_OR_RETURN(SmallFiles files, ReadModelFiles(model.adapter->dir));
    files = WithoutConfig(std::move(files));
    for (const auto& [name, content] : model.files) {
      if (name.ends_with(".py") ||
          (name.ends_with("config.json") && !name.starts_with("tokenizer"))) {
        files.try_emplace(name, content);
      }
    }
    model.files = std::move(files);
  }
  if (options.add_tokens.empty()) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const std::set<int32_t> ids, AddTokens(options.add_tokens, model.files));
  if (model.adapter && spec.outline && !std::ranges::includes(spec.trained_tokens, ids)) {
    return absl::InvalidArgumentError(
        "PEFT cannot add tokens to an adapter that exists. Give --model the merged model instead");
  }
  spec.vocab = std::max<int64_t>(spec.vocab, int64_t{*ids.rbegin()} + 1);
  spec.trained_tokens.insert(ids.begin(), ids.end());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<fs::path> ModelName::Locate(const fs::path& known, bool with_weights,
                                           Observer& observer) const {
  HubOptions hub{.revision = revision};
  if (const std::optional<HubSnapshot> snapshot = HubSnapshot::At(known);
      snapshot && snapshot->id == name && !IsDirectory(name)) {
    hub.revision = snapshot->commit;
  }
  hub.wait = [&observer](std::string_view why, absl::Duration length) {
    const std::string line = absl::StrCat("Retrying in ", absl::FormatDuration(length), ": ", why);
    observer.Doing(line);
    if (length >= absl::Seconds(10)) observer.Note(line);
    absl::SleepFor(length);
    return true;
  };
  const auto show = [&observer](std::string_view file, int64_t done, int64_t total) {
    if (done > 0) observer.Downloading(file, done, total);  // Else it may be in the cache.
    return true;
  };
  absl::StatusOr<fs::path> dir = LocateModel(name, with_weights, show, hub);
  observer.Doing("");
  return dir;
}

absl::StatusOr<FoundModel> FindJobModel(const TrainOptions& options,
                                        const std::optional<JobSpec>& earlier,
                                        const fs::path& scratch, Observer& observer) {
  const BuiltInSpec* before = earlier ? earlier->built_in() : nullptr;
  const bool same_revision =
      before != nullptr && before->revision.value_or("main") == options.revision.value_or("main");
  FoundModel model{.base = {options.model, options.revision}};
  ZEROD_RETURN_IF_ERROR(
      FindFolders(options, same_revision ? before->model_dir : "", model, observer));
  if (options.implementation != kNative) {
    model.transformers =
        std::make_shared<Transformers>(scratch / "python", options.trust_remote_code);
  }
  FetchRareFiles(options, model);
  ZEROD_ASSIGN_OR_RETURN(model.files, ReadModelFiles(model.dir));
  const SmallFiles own_files = model.files;
  ZEROD_RETURN_IF_ERROR(ChooseImplementation(options, model, observer));
  ZEROD_RETURN_IF_ERROR(TakeTokens(options, model));
  model.files_dir = model.files == own_files ? model.dir : scratch / "changed_files";
  if (model.files != own_files)
    ZEROD_RETURN_IF_ERROR(WriteModelFiles(model.files, model.files_dir));
  return model;
}

std::string DescribeImplementation(const FoundModel& model) {
  if (!model.spec.outline) return "";
  return absl::StrCat("The model is transformers' own ", model.spec.architecture, ", in Python",
                      model.why_transformers.empty() ? "" : ", since " + model.why_transformers,
                      model.spec.outline->keeps_examples_apart
                          ? ""
                          : "\nExamples are not packed, since the model would not keep them apart");
}

}  // namespace zerod
