#include "client/caller.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

constexpr absl::Duration kLongestPause = absl::Milliseconds(500);
constexpr absl::Duration kChannelLag = absl::Milliseconds(500);

// gRPC reports a failed handshake like a coordinator that is down, but no repeat would mend it.
std::string_view TlsMistake(std::string_view message) {
  const auto has = [message](std::string_view part) {
    return absl::StrContainsIgnoreCase(message, part);
  };
  if (has("Hostname Verification") || has("not in peer certificate")) {
    return "has a certificate for other names. Reach it by one of those";
  }
  if (has("certificate verify failed") || has("CERTIFICATE_VERIFY_FAILED")) {
    return "has a certificate that has expired or is of another cluster. Check the credentials";
  }
  if (has("wrong version number") || has("WRONG_VERSION_NUMBER")) {
    return "does not use TLS, but the credentials here do";
  }
  return "";
}

// Cancelled is what the calls of a coordinator that shuts down end with.
bool IsAway(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

}  // namespace

absl::Status Caller::CallWithRetries(absl::Duration deadline, absl::Duration patience,
                                     absl::FunctionRef<Outcome(grpc::ClientContext&)> attempt) {
  absl::Time since = absl::Now();
  for (absl::Duration pause = kRetryPause;; pause = std::min(pause * 1.5, kLongestPause)) {
    const Outcome outcome = attempt(*NewContext(deadline));
    if (!IsAway(outcome.status)) return outcome.status;
    ZEROD_RETURN_IF_ERROR(Sleep(absl::ZeroDuration()));
    if (outcome.final) return outcome.status;
    const std::string_view message = outcome.status.message();
    if (const std::string_view mistake = TlsMistake(message); !mistake.empty()) {
      return absl::UnauthenticatedError(
          absl::StrCat("the coordinator at ", address_, " ", mistake, "."));
    }
    if (outcome.advanced) {
      since = absl::Now();
      pause = kRetryPause;
    }
    if (absl::Now() - since >= patience) {
      // A call can learn that its socket has closed before the channel does.
      const bool answered = !absl::IsDeadlineExceeded(outcome.status) &&
                            !connection_.channel()->WaitForStateChange(
                                GRPC_CHANNEL_READY, absl::ToChronoTime(absl::Now() + kChannelLag));
      if (answered) return outcome.status;
      return absl::UnavailableError(
          absl::StrCat("cannot reach the coordinator at ", address_, ": ", message));
    }
    ZEROD_RETURN_IF_ERROR(Sleep(pause));
  }
}

absl::Status Caller::Sleep(absl::Duration duration) {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&interrupted_), duration)
             ? absl::CancelledError("interrupted")
             : absl::OkStatus();
}

void Caller::Interrupt() {
  const absl::MutexLock lock(mutex_);
  interrupted_ = true;
  for (const std::weak_ptr<grpc::ClientContext>& call : calls_) {
    if (const std::shared_ptr<grpc::ClientContext> live = call.lock()) live->TryCancel();
  }
}

std::shared_ptr<grpc::ClientContext> Caller::NewContext(absl::Duration deadline) {
  std::shared_ptr<grpc::ClientContext> call = connection_.NewContext(deadline);
  const absl::MutexLock lock(mutex_);
  if (interrupted_) call->TryCancel();
  std::erase_if(calls_, [](const auto& earlier) { return earlier.expired(); });
  calls_.push_back(call);
  return call;
}

}  // namespace zerod
