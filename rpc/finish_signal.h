#ifndef ZEROD_RPC_FINISH_SIGNAL_H_
#define ZEROD_RPC_FINISH_SIGNAL_H_

#include <csignal>

namespace zerod {

// On this signal zerod-server takes no new call, and exits with 0 once those under way have ended.
// Some never do, so the sender kills it after a while. That loses nothing but their answers.
inline constexpr int kFinishSignal = SIGUSR1;

}  // namespace zerod

#endif  // ZEROD_RPC_FINISH_SIGNAL_H_
