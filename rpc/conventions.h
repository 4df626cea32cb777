// What the programs agree on that proto/ cannot say: variables, an exit status, a signal, limits
// and phrases.

#ifndef ZEROD_RPC_CONVENTIONS_H_
#define ZEROD_RPC_CONVENTIONS_H_

#include <csignal>

namespace zerod {

// By these a worker tells a rank who it is, besides those of rpc/endpoint.h.
inline constexpr char kJobVariable[] = "ZEROD_JOB";
inline constexpr char kGenerationVariable[] = "ZEROD_GENERATION";
inline constexpr char kRankVariable[] = "ZEROD_RANK";
// In a warm rank: the descriptor from which it reads a byte when its generation begins.
inline constexpr char kWarmVariable[] = "ZEROD_WARM";
// For the script of `zerod run`: its standard output and error, as inherited descriptors: "7,8".
inline constexpr char kScriptOutputVariable[] = "ZEROD_SCRIPT_OUTPUT";

// A rank's exit status if its worker cannot serve the job. The last line of its log says why.
inline constexpr int kExitDeclined = 77;

// Ends the reason for declining a job, after the path of a file that is missing.
inline constexpr char kNotOnHost[] = " is not on this worker's host";

// Begins what a preparation says while it does no work, so that its worker can prepare another job.
inline constexpr char kPreparationWaits[] = "Waiting for ";

// On this signal zerod-server takes no new call, and exits with 0 once those under way have ended.
// Some never do, so the sender kills it after a while. That loses nothing but their answers.
inline constexpr int kFinishSignal = SIGUSR1;

// Of a message from a worker, in bytes. The worker's log has the rest.
inline constexpr size_t kLongestMessage = 4000;

// A job's priority is from minus this to this.
inline constexpr int kHighestPriority = 1000;

}  // namespace zerod

#endif  // ZEROD_RPC_CONVENTIONS_H_
