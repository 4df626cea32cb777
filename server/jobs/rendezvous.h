// The key-value store in which the ranks of each job's current generation meet.

#ifndef ZEROD_SERVER_JOBS_RENDEZVOUS_H_
#define ZEROD_SERVER_JOBS_RENDEZVOUS_H_

#include <map>
#include <string>
#include <utility>

#include "server/commit_queue.h"
#include "server/jobs/job_machine.h"
#include "server/reply.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// The caller checks that a rank's generation is running.
class Rendezvous {
 public:
  explicit Rendezvous(CommitQueue& commits) : commits_(commits) {}

  void Restore(const std::string& job_id, std::map<std::string, std::string> values) {
    generations_[job_id].values = std::move(values);
  }
  void Set(const v1::StoreSetRequest& request);
  // Waits until the key is set.
  void Get(const v1::StoreGetRequest& request, Reply<v1::StoreGetResponse> reply);
  // Forgets the values of the generation that `job` has just ended, and fails its waiting calls.
  void EndGeneration(const JobMachine& job);

 private:
  struct Waiter {
    v1::RankId rank;
    Reply<v1::StoreGetResponse> reply;
  };
  struct Generation {
    std::map<std::string, std::string> values;
    std::multimap<std::string, Waiter> waiters;  // By key.
  };

  CommitQueue& commits_;
  std::map<std::string, Generation> generations_;  // By job.
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_RENDEZVOUS_H_
