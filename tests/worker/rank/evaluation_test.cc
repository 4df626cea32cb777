// `zerod train --eval-data`.

#include <ATen/ATen.h>

#include <nlohmann/json.hpp>

#include "storage/files.h"
#include "tests/support/paths.h"
#include "tests/worker/rank/plain_model.h"
#include "tests/worker/rank/tiny_job.h"

namespace zerod {
namespace {

using testing::HasSubstr;
using testing::Not;

const std::string kEvalConfig = R"(
    "train_batch_size": 4, "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}})";

// Four micro-batches, the last of them short, which three workers cannot share evenly.
std::vector<Row> HeldOut() {
  const std::vector<Row> rows = UnevenRows(47);
  return {rows.begin() + 40, rows.end()};
}

ModelFixture Gpt2WithDropout() {
  ModelFixture model = ModelFixture::Gpt2();
  model.config["embd_pdrop"] = model.config["attn_pdrop"] = model.config["resid_pdrop"] = "0.1";
  return model;
}

double PlainLoss(const std::filesystem::path& model_dir) {
  const NamedWeights weights = ReadWeights(model_dir);
  std::vector<at::Tensor> logits, targets;
  for (const Row& row : HeldOut()) {
    logits.push_back(
        PlainLogits(Gpt2WithDropout().Spec(), weights, at::tensor(row.ids)).slice(0, 0, -1));
    targets.push_back(at::tensor(row.labels).slice(0, 1));
  }
  return at::cross_entropy_loss(at::cat(logits), at::cat(targets)).item<double>();
}

double EvalLoss(const TinyJob& job) {
  return nlohmann::json::parse(ReadFile(job.out() / "summary.json").value()).at("eval_loss");
}

TEST(Evaluation, CountsEachRowOnceAndWithoutDropoutOnAnyWorkers) {
  TinyJob job(Gpt2WithDropout());
  const std::string flags =
      "--steps 3 --reproducible --precision fp32 --eval-every 2 --eval-data " +
      job.WriteRows("held-out.jsonl", HeldOut());
  const std::string output = job.Run(kEvalConfig, flags + " --stage 0 --workers 1").output();
  const double loss = EvalLoss(job);
  EXPECT_NEAR(loss, PlainLoss(job.out() / "model"), 1e-5);
  for (const char* step : {"0", "2", "3"}) {
    EXPECT_THAT(output, HasSubstr(absl::StrCat("Evaluation after step ", step)));
  }
  EXPECT_THAT(output, Not(HasSubstr("Evaluation after step 1")));
  EXPECT_THAT(output, HasSubstr("perplexity"));

  job.Run(kEvalConfig, flags + " --stage 3 --workers 3");
  EXPECT_EQ(EvalLoss(job), loss);
}

TEST(Evaluation, LeavesTheBitsAloneWithDropoutFp8AndACrash) {
  TinyJob job(Gpt2WithDropout());
  const std::string flags =
      "--steps 4 --reproducible --precision bf16 --set fp8.enabled=true --stage 3 --workers 2";
  const std::string evaluating =
      flags + " --eval-every 1 --eval-data " + job.WriteRows("held-out.jsonl", HeldOut());
  const std::string hash = job.Run(kEvalConfig, flags).summary->weights_hash;
  EXPECT_EQ(job.Run(kEvalConfig, evaluating).summary->weights_hash, hash);
  const double loss = EvalLoss(job);

  // The ranks die between the last checkpoint and the last evaluation.
  const TrainRun crashed =
      job.Run(kEvalConfig, evaluating + " --rank-program " + BuiltProgram("faulty_rank"),
              {{"CRASH_AT", "4"}});
  EXPECT_EQ(crashed.summary->recoveries, 1);
  EXPECT_EQ(crashed.summary->weights_hash, hash);
  EXPECT_EQ(EvalLoss(job), loss);
}

}  // namespace
}  // namespace zerod
