// One job's life as a pure state machine: no clock, disk, thread or network.

#ifndef ZEROD_SERVER_JOB_MACHINE_H_
#define ZEROD_SERVER_JOB_MACHINE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config.h"
#include "core/step_rule.h"
#include "server/lease.h"
#include "zerod/v1/records.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// What must be on disk before anybody hears of it.
struct JobChange {
  v1::JobStatus status;
  std::optional<v1::StepRecord> step;
};

// An event may return a change. The caller stores it and then calls Commit(), which alone alters
// job(). All else in here can be lost in a restart: the ranks' repeated calls bring it back.
//
// worker.proto lists each event's errors.
class JobMachine {
 public:
  using Outcome = std::optional<JobChange>;

  // A job with no status is new: it is checked, and queued. A stored one goes on in its generation,
  // with fresh leases.
  static absl::StatusOr<JobMachine> Create(v1::Job job, Lease lease, Instant now);

  const v1::Job& job() const { return job_; }
  const v1::JobStatus& status() const { return job_.status(); }
  bool queued() const { return status().state() == v1::JOB_STATE_QUEUED; }
  bool running() const { return status().state() == v1::JOB_STATE_RUNNING; }
  int64_t step() const { return status().step_state().step(); }
  v1::Assignment AssignmentFor(int rank) const;

  // Whether `id` is a rank of the job's latest generation, and whether that is still running.
  absl::Status CheckCurrent(const v1::RankId& id) const;
  absl::Status CheckRunning(const v1::RankId& id) const;

  // Forms a generation of these workers, in rank order.
  JobChange Start(std::span<const v1::WorkerId> workers) const;

  absl::Status Join(const v1::RankId& id, Instant now);
  absl::Status Heartbeat(const v1::RankId& id);
  absl::StatusOr<Outcome> Report(const v1::RankId& id, StepReport report, Instant now);
  absl::StatusOr<Outcome> Finish(const v1::FinishRankRequest& request);
  absl::StatusOr<Outcome> Fail(const v1::RankId& id, const absl::Status& cause);
  absl::StatusOr<Outcome> RankExited(const v1::RankId& id, std::string_view how);
  // `how` continues a sentence that begins with the worker's name.
  Outcome WorkerLost(int rank, std::string_view how) const;
  // Counts `listened` against every lease.
  Outcome Tick(absl::Duration listened);

  void Commit(const JobChange& change, Instant now);

 private:
  struct Rank {
    // kEchoed: it has failed because it lost a peer.
    enum class Phase { kStarting, kTraining, kFinished, kEchoed };

    Phase phase = Phase::kStarting;
    absl::Duration silence;
    std::optional<StepReport> report;  // Of the next step.
    int64_t peak_rss_bytes = 0;

    bool done() const { return phase == Phase::kFinished || phase == Phase::kEchoed; }
  };

  // The first report of a lost peer: the job's cause of failure only if no better one arrives.
  struct Echo {
    int rank = 0;
    std::string message;
    absl::Duration waited;
  };

  JobMachine() = default;

  JobChange Decide(Instant now) const;
  JobChange Failure(absl::StatusCode code, std::string_view reason) const;
  JobChange RankFailure(int rank, absl::StatusCode code, std::string_view what) const;
  JobChange EchoFailure() const;
  std::string LogPath(int rank) const;
  bool AllRanks(Rank::Phase phase) const;

  v1::Job job_;
  TrainConfig config_;
  Lease lease_;
  std::vector<Rank> ranks_;
  size_t reports_ = 0;
  Instant step_began_;
  std::string weights_hash_;
  std::optional<Echo> echo_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOB_MACHINE_H_
