// What a soak does to one job: a pure function of a seed.

#ifndef ZEROD_TESTS_SOAK_PLAN_H_
#define ZEROD_TESTS_SOAK_PLAN_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace zerod::soak {

inline constexpr int kCheckpointEvery = 2;
inline constexpr int kKeepCheckpoints = 2;

enum class Action {
  kKillRank,
  kKillWorker,
  kKillTwoWorkers,  // At once: a rank's, and its partner's.
  kKillCoordinator,
  kKillEverything,
  kFreezeRank,
  kFreezeWorker,  // With its rank. Both wake once the job has gone on without them.
  kFreezeCoordinator,
  kStickRank,  // It goes on sending heartbeats.
  kTerminate,  // SIGTERM: to a cluster's worker, or to `zerod train`.
  kHangUp,     // SIGHUP: to the same, and to all that it has started.
  // Until the next fault's step, the standard output of `train` or of the daemons is a full pipe.
  kBlockOutput,
  kBreakWorker,  // Its ranks die as they start, until the next fault's step.
  kFlapWorker,   // It is killed for as long as the job comes back to it.
  kResize,
  kPause,
  kFillDisk,       // That of the checkpoints and the metrics, until the next fault's step.
  kFillStore,      // That of the coordinator's database, for one write.
  kThrottleStore,  // The object store, until the next fault's step.
  kCutOffStore,    // Until a save has failed. Perhaps a rank is killed meanwhile.
  kDamageCheckpoint,
  // Its folder is edited or moved, until the next fault's step, and then a rank is killed.
  kChangeModel,
  // The job must fail with the right error. Its command is then run again.
  kKillUntilFailure,
  // The ranks must keep the result until there is room for it.
  kFillAtTheEnd,
};
inline constexpr int kActions = static_cast<int>(Action::kFillAtTheEnd) + 1;

enum class Moment {
  kBeforeStep,
  kDecisionStored,  // But not yet announced.
  kLoading,         // Rank 0 is killed before the step, and the next generation reads a checkpoint.
  kCopying,         // In the replica that follows the step.
  // In the save that follows the step.
  kWritingShard,
  kWritingManifest,
  kPublishing,
  kPublished,  // But not yet committed.
  kDeleting,   // An old checkpoint.
  // After the last step.
  kWritingModel,
  kModelWritten,
  kWritingSummary,
};
inline constexpr int kMoments = static_cast<int>(Moment::kWritingSummary) + 1;

struct Fault {
  int64_t step = 0;
  Action action = Action::kKillRank;
  Moment moment = Moment::kBeforeStep;
  int rank = 0;     // Of the victim, modulo the number of ranks.
  int workers = 0;  // For kResize.
  int variant = 0;  // Of the damage.
};

struct Plan {
  static Plan FromSeed(uint64_t seed);

  bool on_cluster = false;  // `serve`, `worker` and `submit`, or else `train`.
  bool in_store = false;    // --out is in an object store.
  int replicate_every = 0;
  std::string precision = "fp32";
  int stage = 3;  // Each time that the command is run again, it takes the next.
  int workers = 2;
  int64_t steps = 0;
  std::vector<Fault> faults;  // By rising step.
};

std::string_view NameOf(Action action);
std::string Describe(const Fault& fault);
// All but the faults.
std::string Describe(const Plan& plan);
// The pattern of the event at which the fault strikes. Not for kBeforeStep.
std::string TripwireOf(const Fault& fault);

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_PLAN_H_
