// What the jobs of a Hugging Face model share, whether zerod or transformers runs it.

#ifndef ZEROD_WORKER_RANK_TRAINER_TOKEN_WORKLOAD_H_
#define ZEROD_WORKER_RANK_TRAINER_TOKEN_WORKLOAD_H_

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/config/config.h"
#include "core/job_spec.h"
#include "data/token_cache.h"
#include "models/hf/export_transformers.h"
#include "worker/rank/job/job_authority.h"
#include "worker/rank/job/workload.h"
#include "zerod/job.h"

namespace zerod {

class TokenWorkload : public Workload {
 public:
  int64_t CountRows(Split split) const override {
    return split == Split::kEval && !held_out_ ? 0 : DataOf(split).rows();
  }
  int64_t CountTargets(Split split, int64_t row) const override {
    return DataOf(split).CountTargets(row);
  }

 protected:
  explicit TokenWorkload(Job& job);

  const TokenCache& DataOf(Split split) const {
    return split == Split::kTrain ? data_ : *held_out_;
  }
  JobAuthority& authority() const { return dynamic_cast<JobAuthority&>(*job_.coordinator()); }
  // A job that only evaluates has a frozen engine: no optimizer, and no coordinator.
  std::string EngineConfig() const;
  std::shared_ptr<StepAuthority> EngineCoordinator() const;
  // Collective. Call it after the loading, so that it also finds what changed during that. The
  // arguments are DigestBase()'s.
  void RequireSameWeights(const ModelSpec& stored, const WeightReader& read);
  ResultFolders FoldersOfResult() const;
  absl::StatusOr<std::map<std::string, std::string>> FilesOfResult() const;

  Job& job_;
  const BuiltInSpec& inputs_;
  const TrainConfig config_;

 private:
  TokenCache data_;
  std::optional<TokenCache> held_out_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_TOKEN_WORKLOAD_H_
