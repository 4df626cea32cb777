// What can be written to the job store.

#ifndef ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
#define ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_

#include <optional>
#include <string>
#include <variant>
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

struct JobUpdate {
  std::string job_id;
  JobChange change;
};

// A value of the store in which the ranks of the job's current generation meet.
struct RendezvousValue {
  std::string job_id;
  std::string key;
  std::string value;
};

// A Job is a new one.
using JobWrite = std::variant<v1::Job, JobUpdate, RendezvousValue>;

}  // namespace zerod

#endif  // ZEROD_STORAGE_JOB_STORE_JOB_CHANGE_H_
