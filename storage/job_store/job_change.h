// One write to a job's records.

#ifndef ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
#define ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_

#include <optional>
#include <vector>

#include "zerod/v1/records.pb.h"

namespace zerod {

// What must be on disk, all or nothing, before anybody hears of it.
struct JobChange {
  v1::JobStatus status;
  std::optional<v1::StepRecord> step;
  std::optional<v1::Checkpoints> checkpoints;  // Replace the job's.
  std::vector<v1::JobEvent> events;
  // Drops the generation's rendezvous, and every step after that of `status`.
  bool ends_generation = false;
  std::optional<v1::JobSpec> spec;  // Of a job that came as a request.
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
