// The recent faults of each worker, by which jobs avoid it. A restart of the coordinator loses
// them.
//
// After one fault a worker is chosen last. After a second it is *set aside*: only a job that cannot
// do without it gets it. A checkpoint that it has helped to save clears its record.

#ifndef ZEROD_SERVER_POOL_STANDINGS_H_
#define ZEROD_SERVER_POOL_STANDINGS_H_

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "rpc/lease.h"
#include "storage/job_store/job_change.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

struct Standing {
  // Whether the latest fault is the worker's own, and cannot have been its job's.
  bool is_own_fault() const { return latest.worker_lost || !latest.joined; }
  bool IsAsideFor(const std::string& job_id) const;
  // Continues "NAME is set aside". Empty if it is not.
  std::string DescribeAside() const;

  std::string host;
  std::string device_name;
  int faults = 0;
  Culprit latest;
  std::set<std::string> jobs;  // That the faults hit.
  absl::Duration age;          // Of the latest.
  absl::Duration term;         // For which that sets it aside.
};

// By the workers' names, so that a record outlasts a worker's restart.
class Standings {
 public:
  explicit Standings(Lease lease) : lease_(lease) {}

  const Standing& AddFault(const std::string& name, const v1::WorkerInfo& info,
                           const std::string& job_id, const Culprit& culprit);
  void Clear(const std::string& name) { standings_.erase(name); }
  // The job has failed, so the faults that may have been its own were.
  void BlameJob(const std::string& job_id);
  // A default name changes with each start. So a worker that joins takes over the record of a lost
  // one with its host and device.
  void OnJoin(const std::string& name, const v1::WorkerInfo& info,
              absl::FunctionRef<bool(const std::string&)> is_connected);
  void Tick(absl::Duration listened);

  // With no faults, if it has no record.
  const Standing& Of(const std::string& name) const;
  // For each host that has any, how many of its workers have faults.
  std::map<std::string_view, int> FaultyWorkersByHost() const;

 private:
  const Lease lease_;
  const Standing clean_{};
  std::map<std::string, Standing> standings_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_POOL_STANDINGS_H_
