// What a worker tells the coordinator of itself, so that it gets only jobs that it can run.

#ifndef ZEROD_WORKER_AGENT_OFFER_H_
#define ZEROD_WORKER_AGENT_OFFER_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "host/sandbox/roots.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// As typed.
struct OfferFlags {
  std::vector<std::string> roots;
  std::vector<std::string> read_roots;
  std::string rank_program;
  std::string device = "auto";  // Or cpu, cuda, cuda:N.
  bool allow_python = false;
  bool no_query = false;
};

struct Offer {
  // Runs the rank program to ask it, unless `no_query`.
  static absl::StatusOr<Offer> Make(const OfferFlags& flags);

  v1::WorkerInfo info;
  Roots roots;
  // All that --device allows, as it would name them. The worker has the first.
  std::vector<std::string> devices;
  // For its ranks and tasks: the roots and the device.
  std::map<std::string, std::string> environment;
};

// HOST-PID-xxxx. Containers may share the first two.
std::string DefaultWorkerName();

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_OFFER_H_
