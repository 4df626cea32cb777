#include "host/stop_signals.h"

#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>

#include "host/standard_streams.h"

namespace zerod {

StopSignals::Handler::Handler(StopSignals& signals, std::function<void()> on_signal)
    : signals_(signals) {
  const absl::MutexLock lock(signals_.mutex_);
  signals_.on_signal_ = std::move(on_signal);
}

StopSignals::Handler::~Handler() {
  const absl::MutexLock lock(signals_.mutex_);
  signals_.on_signal_ = nullptr;
}

StopSignals& StopSignals::Install(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler == SIG_IGN) sigdelset(&set, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  auto* self = new StopSignals();
  std::thread([self, set] {
    int signal = 0;
    while (sigwait(&set, &signal) == 0) {
      const absl::MutexLock lock(self->mutex_);
      if (signal == SIGQUIT || (signal == SIGINT && self->received_ != 0)) self->urgent_ = true;
      self->received_ = signal;
      if (!self->on_signal_) self->Die();
      self->on_signal_();
    }
  }).detach();
  return *self;
}

void StopSignals::Die() const {
  const int signal = received_;
  AwaitPrinted();
  if (signal == SIGQUIT) std::_Exit(128 + signal);  // Raising it would dump core.
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, signal);
  std::signal(signal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
  std::raise(signal);
  std::_Exit(128 + signal);  // A container's first process cannot signal itself.
}

}  // namespace zerod
