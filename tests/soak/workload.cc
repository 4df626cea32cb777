#include "tests/soak/workload.h"

#include <fnmatch.h>

#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "storage/files.h"
#include "tests/support/model_fixture.h"
#include "tests/support/train_run.h"

namespace zerod::soak {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// What may differ from one run to the next. A command that is run again moves a model aside.
constexpr char kOwnFiles[] =
    "@(logs/*.log|state/db/*|model.old*|checkpoints/"
    "step-+([0-9])?(.+([0-9]))?(~damaged-+([0-9]))?(/*))";

// Without what tells how the job ran.
Json Outcome(const std::string& text) {
  Json object = Json::parse(text);
  for (const char* key : {"seconds", "workers", "recoveries", "repeated_steps", "peak_rss_bytes"})
    object.erase(key);
  return object;
}

void RequireEqual(const std::string& name, const Json& found, const Json& wanted) {
  if (found == wanted) return;
  throw std::runtime_error(
      absl::StrCat(name, " has ", found.dump(), ", and the undisturbed run's has ", wanted.dump()));
}

void RequireSameMetrics(const fs::path& found_file, const fs::path& wanted_file) {
  const auto next = [](std::ifstream& lines) {
    std::string line;
    return std::getline(lines, line) ? Outcome(line) : Json();
  };
  std::ifstream found(found_file);
  std::ifstream wanted(wanted_file);
  while (found || wanted) RequireEqual("metrics.jsonl", next(found), next(wanted));
}

void RequireNoOtherFiles(const fs::path& out, const fs::path& calm) {
  for (const fs::path& path : fs::recursive_directory_iterator(out)) {
    const fs::path name = path.lexically_relative(out);
    if (fs::exists(calm / name) || fnmatch(kOwnFiles, name.c_str(), FNM_EXTMATCH) == 0) continue;
    throw std::runtime_error("left behind: " + path.native());
  }
  int kept = 0;
  for (const fs::path& path : fs::directory_iterator(out / "checkpoints")) {
    const bool set_aside = path.filename().native().find('~') != std::string::npos;
    if (!set_aside && fs::exists(path / "manifest.json")) ++kept;
  }
  if (kept > kKeepCheckpoints)
    throw std::runtime_error(absl::StrCat(kept, " checkpoints are left"));
}

}  // namespace

Workload::Workload(fs::path dir) : dir_(std::move(dir)) {
  ModelFixture model = ModelFixture::Gpt2();
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) model.config[key] = "0.1";
  model.config["n_embd"] = "16";
  model.Write(dir_ / "model");
  std::ofstream text(dir_ / "squares.txt");
  for (int i = 0; i < 200; ++i) text << i * i << ' ';
}

Words Workload::Flags(const Plan& plan, const fs::path& copy) const {
  Words flags = {"--model=" + copy.native(),
                 "--data=" + (dir_ / "squares.txt").native(),
                 "--precision=" + plan.precision,
                 absl::StrCat("--steps=", plan.steps),
                 absl::StrCat("--checkpoint-every=", kCheckpointEvery),
                 absl::StrCat("--keep-checkpoints=", kKeepCheckpoints),
                 plan.replicate_every > 0 ? absl::StrCat("--replicate-every=", plan.replicate_every)
                                          : "--replicate-every=off",
                 "--stall-seconds=12",
                 "--reproducible",
                 "--device=cpu",
                 "--threads=1",
                 "--lr=0.003",
                 "--seq-len=8",
                 "--batch-size=3",
                 "--micro-batch-size=1",
                 "--set=zero_optimization.stage3_param_persistence_threshold=100"};
  if (plan.precision == "fp16") {
    // The loss scale starts too high and grows quickly, so steps overflow all along.
    flags.insert(flags.end(), {"--set=fp16.initial_scale_power=18",
                               "--set=fp16.loss_scale_window=2", "--set=fp16.hysteresis=1"});
  }
  return flags;
}

fs::path Workload::Undisturbed(const Plan& plan) const {
  fs::path out = dir_ / absl::StrCat("undisturbed-", plan.precision, "-", plan.steps);
  if (fs::exists(out / "summary.json")) return out;
  Words flags = Flags(plan, model());
  flags.emplace_back("--workers=1");
  const TrainRun run = RunTrain(out, flags);
  if (run.exit_code != 0) throw std::runtime_error("the undisturbed run failed:\n" + run.output());
  return out;
}

void Workload::RequireUndisturbedResult(const Plan& plan, const fs::path& out) const {
  const fs::path calm = Undisturbed(plan);
  RequireSameMetrics(out / "metrics.jsonl", calm / "metrics.jsonl");
  RequireEqual("summary.json", Outcome(ReadFile(out / "summary.json").value()),
               Outcome(ReadFile(calm / "summary.json").value()));
  for (const fs::path& wanted : fs::directory_iterator(calm / "model")) {
    const fs::path found = out / "model" / wanted.filename();
    if (ReadFile(found).value() == ReadFile(wanted).value()) continue;
    throw std::runtime_error(found.native() + " differs from the undisturbed run's");
  }
  RequireNoOtherFiles(out, calm);
}

}  // namespace zerod::soak
