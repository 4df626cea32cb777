// The long-lived worker: it joins the coordinator, and starts and ends ranks as it is told.

#ifndef ZEROD_WORKER_AGENT_AGENT_H_
#define ZEROD_WORKER_AGENT_AGENT_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "proto/endpoint.h"
#include "worker/agent/stop_signals.h"

namespace zerod {

struct AgentOptions {
  Endpoint coordinator;
  std::string name;
  std::string rank_program;
  std::function<void()> on_registered;
};

// Returns OK after a signal, or an error when the coordinator refuses the worker or is lost. By
// then its rank is gone.
absl::Status RunAgent(const AgentOptions& options, StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_AGENT_H_
