// What can be written to the job store.

#ifndef ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
#define ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "zerod/v1/records.pb.h"

namespace zerod {

// Where the fault was that ends a generation.
struct Culprit {
  int rank = 0;
  std::string cause;
  bool worker_lost = false;
  bool joined = false;  // Until then, a rank knows nothing of its job.
};

// What must be on disk, all or nothing, before anybody hears of it.
struct JobChange {
  v1::JobStatus status;
  std::optional<v1::StepRecord> step;
  std::optional<v1::Checkpoints> checkpoints;  // Replace the job's.
  std::vector<v1::JobEvent> events;
  // Drops the generation's rendezvous, and every step after that of `status`.
  bool ends_generation = false;
  std::optional<v1::JobSpec> spec;  // Replaces the job's.
  std::optional<Culprit> culprit;   // Not stored.
  bool moves_step = false;          // Within a generation, or between two.

  bool drops_later_steps() const { return ends_generation || moves_step; }
};

struct JobUpdate {
  std::string job_id;
  JobChange change;
  // Then `change.status` need not have `members` and `local_ranks`, which are long in a large job.
  bool keeps_members = false;
};

// A value of the store in which the ranks of the job's current generation meet.
struct RendezvousValue {
  std::string job_id;
  std::string key;
  std::string value;
};

// Files a job that has ended: it is no longer open, and lists have it. Again after each change.
struct EndedJob {
  v1::Job outline;
  std::string folder;  // That it has written to, as FolderKey() spells it. Empty if none.
};

// Removes every record of a job that has been filed so.
struct RemovedJob {
  EndedJob filed;
  int64_t last_sequence = 0;  // Of any job, so that none is used again.
};

struct RemovedUser {
  std::string name;
};

// A store is a backup from when it is copied until a coordinator has taken it up.
struct BackupMark {
  bool is_backup = false;
};

// A Job is open, and replaces any of its id. A StoredValue is copied from a store of the same
// format.
using JobWrite = std::variant<v1::Job, JobUpdate, RendezvousValue, EndedJob, RemovedJob, v1::User,
                              RemovedUser, BackupMark, v1::StoredValue>;

}  // namespace zerod

#endif  // ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
