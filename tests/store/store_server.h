// A real S3 server on loopback, and a link to it that can fail. Failures throw.

#ifndef ZEROD_TESTS_STORE_STORE_SERVER_H_
#define ZEROD_TESTS_STORE_STORE_SERVER_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <list>
#include <memory>
#include <thread>

#include "host/subprocess.h"
#include "storage/descriptor.h"
#include "tests/support/process.h"

namespace zerod {

inline constexpr char kTestAccessKey[] = "test-access-key";
inline constexpr char kTestSecretKey[] = "test-secret-key";

// It has the bucket `jobs`.
class StoreServer {
 public:
  explicit StoreServer(const std::filesystem::path& dir);

  int port() const { return port_; }

 private:
  std::unique_ptr<Subprocess> process_;
  int port_ = 0;
};

// What makes the AWS SDK use that port, with nothing from the user's files or an instance's
// metadata.
Environment StoreVariables(int port, const std::filesystem::path& cache);

class FlakyLink {
 public:
  enum class Mode { kUp, kThrottling, kDown };  // The second refuses every fourth request.

  explicit FlakyLink(int store_port);
  ~FlakyLink();

  int port() const { return port_; }
  void Set(Mode mode) { mode_ = mode; }
  int64_t refusals() const { return refusals_; }
  int64_t bytes_from_store() const { return bytes_from_store_; }

 private:
  void Relay(const Descriptor& client, const std::stop_token& stop);

  const int store_port_;
  int port_ = 0;
  Descriptor listener_;
  std::atomic<Mode> mode_ = Mode::kUp;
  std::atomic<int64_t> requests_ = 0;
  std::atomic<int64_t> refusals_ = 0;
  std::atomic<int64_t> bytes_from_store_ = 0;
  std::list<std::jthread> relays_;
  std::jthread acceptor_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_STORE_STORE_SERVER_H_
