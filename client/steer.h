// The commands that act on a running coordinator. Each returns the exit status.

#ifndef ZEROD_CLIENT_STEER_H_
#define ZEROD_CLIENT_STEER_H_

#include <optional>
#include <string>
#include <vector>

namespace zerod {

// The flags, as typed. docs/cli.md describes them.
struct SteerOptions {
  std::string coordinator;
  std::string job_id;
  std::optional<int> workers;
  std::vector<std::string> roots;
  std::string name;
  std::string rank_program;
};

// `zerod save`. Waits for the checkpoint.
int Save(const SteerOptions& options);
// `zerod resize`. Does not wait.
int Resize(const SteerOptions& options);
// `zerod worker`: this process becomes zerod-worker.
int BecomeWorker(const SteerOptions& options);

}  // namespace zerod

#endif  // ZEROD_CLIENT_STEER_H_
