// The long-lived worker: it joins the coordinator, and starts and ends ranks and tasks as it is
// told.

#ifndef ZEROD_WORKER_AGENT_AGENT_H_
#define ZEROD_WORKER_AGENT_AGENT_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "host/stop_signals.h"
#include "rpc/endpoint.h"
#include "worker/agent/offer.h"

namespace zerod {

struct AgentOptions {
  Endpoint coordinator;
  std::string name;
  Offer offer;
  std::function<void()> on_registered;
};

// Waits for a coordinator that is down. It returns OK when it has been drained, or after a signal:
// once its job has saved and let it go or, if the signal is urgent, at once. An error means that
// the coordinator refused the worker. Either way its rank is gone.
absl::Status RunAgent(const AgentOptions& options, StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_AGENT_H_
