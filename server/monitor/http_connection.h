// The page's connections. One thread waits for all that have yet to send a whole request, so a
// stranger who sends nothing, or half of one, keeps nobody out.

#ifndef ZEROD_SERVER_MONITOR_HTTP_CONNECTION_H_
#define ZEROD_SERVER_MONITOR_HTTP_CONNECTION_H_

#include <openssl/ssl.h>
#include <poll.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "host/clock.h"
#include "storage/descriptor.h"

namespace zerod {

// It carries one request, and its response.
class HttpConnection {
 public:
  // Accepts connections until `listener` is shut down, and passes each on once its head has come.
  // If `tls` returns null they are plain.
  static void Accept(int listener, const std::function<SSL_CTX*()>& tls,
                     const std::function<void(std::shared_ptr<HttpConnection>)>& on_request);

  // The request's line and headers.
  const std::string& head() const { return head_; }
  // Waits for the reader, and gives up on one that takes nothing for a few seconds.
  void Send(std::string_view response);

 private:
  enum class Head { kWhole, kPartial, kBroken };

  HttpConnection(Descriptor socket, SSL_CTX* tls);

  Head Receive();
  pollfd Awaited() const;

  const Descriptor socket_;
  const std::unique_ptr<BIO, decltype(&BIO_free_all)> stream_;
  const absl::Duration accepted_ = SteadyNow();
  std::string head_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_HTTP_CONNECTION_H_
