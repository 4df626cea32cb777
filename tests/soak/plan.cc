#include "tests/soak/plan.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/soak/controls.h"

namespace zerod::soak {
namespace {

using enum Action;
using enum Moment;

constexpr int kFaults = 11;
// A save is settled by the time of the next, so each fault is over before the next one's step. No
// step has more than the two faults that a job bears.
constexpr int64_t kStepsAFault = int64_t{2} * kCheckpointEvery;
// By then there is a checkpoint to load, and one to delete.
constexpr int64_t kFirstStep = int64_t{kKeepCheckpoints + 1} * kCheckpointEvery;

struct ActionRow {
  std::string_view name;
  int weight;  // Among the faults before the last step.
};
constexpr std::array<ActionRow, kActions> kActionRows = {{
    {"kill a rank", 10},
    {"kill a worker", 10},
    {"kill two workers", 7},
    {"kill the coordinator", 16},
    {"kill everything", 6},
    {"freeze a rank", 4},
    {"freeze a worker", 4},
    {"freeze the coordinator", 3},
    {"make a rank stick", 4},
    {"send SIGTERM", 6},
    {"send SIGHUP", 5},
    {"block the standard output", 5},
    {"break a worker's ranks", 6},
    {"kill a worker again and again", 6},
    {"resize", 10},
    {"pause and resume", 7},
    {"fill the disk", 12},
    {"fill the job store's disk", 9},
    {"throttle the object store", 12},
    {"cut off the object store", 12},
    {"damage a checkpoint", 7},
    {"change the model's folder", 7},
    {"kill until the job fails", 1},
    {"fill the disk at the job's end", 0},
}};

struct MomentRow {
  std::string_view name;
  std::string_view tripwire;
};
constexpr MomentRow kMomentRows[kMoments] = {
    {"before it", ""},
    {"with its decision stored", "synced */db/*.log"},
    {"while loading, after a kill before it", "read */checkpoints/*/shard-*"},
    {"while copying to a replica", "write /memfd:zerod-replica*"},
    {"while writing a shard", "write */.step-STEP~saving-*/shard-*"},
    {"while writing the manifest", "write */.step-STEP~saving-*/manifest.json"},
    {"about to publish", "rename */.step-STEP~saving-*"},
    {"between publishing and committing", "renamed */checkpoints/step-STEP"},
    {"while deleting a checkpoint", "remove */.step-*~deleting/*"},
    {"while writing the model", "write */.model.partial-*/model.safetensors"},
    {"with the model written", "renamed */out/model"},
    {"while writing the summary", "rename */.summary.json.partial-*"},
};

// No distribution of the standard library: they differ between its versions.
class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  int Below(int bound) { return static_cast<int>(random_() % bound); }
  template <typename T>
  T Among(std::initializer_list<T> choices) {
    return choices.begin()[Below(static_cast<int>(choices.size()))];
  }

 private:
  std::mt19937_64 random_;
};

Action ChooseAction(Dice& dice) {
  int total = 0;
  for (const ActionRow& row : kActionRows) total += row.weight;
  int action = 0;
  for (int left = dice.Below(total); left >= kActionRows[action].weight; ++action) {
    left -= kActionRows[action].weight;
  }
  return static_cast<Action>(action);
}

bool NeedsSpareWorker(Action action) { return action == kBreakWorker || action == kFlapWorker; }

bool IsOfStore(Action action) { return action == kThrottleStore || action == kCutOffStore; }

bool Suits(Action action, const Plan& plan, int workers) {
  if (NeedsSpareWorker(action)) return plan.on_cluster || workers > 1;
  if (action == kFillDisk || action == kDamageCheckpoint || action == kBlockOutput)
    return !plan.in_store;
  return !IsOfStore(action) || plan.in_store;
}

Moment ChooseMoment(Action action, const Plan& plan, Dice& dice) {
  if (IsOfStore(action) || action == kStickRank || action == kDamageCheckpoint ||
      action == kKillUntilFailure || action == kBlockOutput || action == kChangeModel ||
      NeedsSpareWorker(action)) {
    return kBeforeStep;
  }
  if (action == kFillDisk) return dice.Among({kBeforeStep, kWritingShard, kWritingManifest});
  if ((action == kKillCoordinator || action == kKillEverything) && dice.Below(4) == 0) {
    return kDecisionStored;
  }
  if (plan.replicate_every == 1 && dice.Below(3) == 0) return kCopying;
  if (plan.in_store) return kBeforeStep;  // The other moments are operations on files.
  return dice.Among({kBeforeStep, kBeforeStep, kBeforeStep, kLoading, kWritingShard,
                     kWritingManifest, kPublishing, kPublished, kDeleting});
}

Fault ChooseLastFault(const Plan& plan, Dice& dice) {
  if (dice.Below(8) == 0) return {plan.steps, kChangeModel, kBeforeStep, 0, 0, dice.Below(1000)};
  if (plan.in_store) return {plan.steps, dice.Among({kCutOffStore, kThrottleStore, kKillWorker})};
  Fault fault{.step = plan.steps};
  fault.action = dice.Among({kKillRank, kKillRank, kKillWorker, kKillCoordinator, kKillEverything,
                             kKillEverything, kFreezeWorker, kFillAtTheEnd});
  if (fault.action == kFillAtTheEnd) return fault;
  fault.moment = dice.Among(
      {kPublishing, kPublished, kDeleting, kWritingModel, kModelWritten, kWritingSummary});
  // `train` writes the summary itself, when its other processes are gone.
  if (fault.moment == kWritingSummary && !plan.on_cluster) fault.action = kKillEverything;
  return fault;
}

}  // namespace

Plan Plan::FromSeed(uint64_t seed) {
  Dice dice(seed);
  Plan plan{.on_cluster = seed % 2 == 0,
            .in_store = seed % 10 >= 8,
            .replicate_every = dice.Among({0, 1, 1, 3}),
            .precision = dice.Among({"fp32", "bf16", "fp16"}),
            .stage = dice.Below(4),
            .workers = dice.Among({1, 2, 2}),
            .steps = kFirstStep + (kFaults - 1) * kStepsAFault};
  int workers = plan.workers;
  for (int64_t step = kFirstStep; step < plan.steps; step += kStepsAFault) {
    Fault fault{.step = step, .action = ChooseAction(dice)};
    while (!Suits(fault.action, plan, workers)) {
      fault.action = ChooseAction(dice);
    }
    fault.moment = ChooseMoment(fault.action, plan, dice);
    if (fault.moment <= kDecisionStored && fault.action != kFillDisk) fault.step += dice.Below(2);
    fault.rank = std::max(0, dice.Below(kMostWorkers + 1) - 1);
    fault.variant = dice.Below(1000);
    if (fault.action == kResize) {
      // Ranks cost more than all else, so a job seldom has many.
      while (fault.workers == 0 || fault.workers == workers) {
        fault.workers = dice.Among({1, 1, 2, 2, kMostWorkers});
      }
      workers = fault.workers;
    }
    plan.faults.push_back(fault);
  }
  plan.faults.push_back(ChooseLastFault(plan, dice));
  return plan;
}

std::string_view NameOf(Action action) { return kActionRows[static_cast<int>(action)].name; }

std::string Describe(const Fault& fault) {
  return absl::StrCat("step ", fault.step, ", ", kMomentRows[static_cast<int>(fault.moment)].name,
                      ": ", NameOf(fault.action),
                      fault.workers > 0 ? absl::StrCat(" to ", fault.workers) : "");
}

std::string Describe(const Plan& plan) {
  return absl::StrCat(plan.on_cluster ? "submit" : "train", " --precision ", plan.precision,
                      " --stage ", plan.stage, " --workers ", plan.workers, " --steps ", plan.steps,
                      " --replicate-every ", plan.replicate_every,
                      plan.in_store ? ", in an object store" : "");
}

std::string TripwireOf(const Fault& fault) {
  return absl::StrReplaceAll(kMomentRows[static_cast<int>(fault.moment)].tripwire,
                             {{"STEP", absl::StrCat(fault.step)}});
}

}  // namespace zerod::soak
