// Makes one request of S3, as often as it takes.

#ifndef ZEROD_STORAGE_OBJECTS_S3_CLIENT_H_
#define ZEROD_STORAGE_OBJECTS_S3_CLIENT_H_

#include <aws/s3/S3Client.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace zerod {

// A URL's two parts.
struct S3Name {
  explicit S3Name(const std::filesystem::path& url);

  // Of the keys in this folder.
  std::string prefix() const { return key.empty() ? "" : key + "/"; }
  std::filesystem::path UrlOf(std::string_view other_key) const;

  std::string bucket;
  std::string key;  // With no final slash.
};

// Thread-safe.
class S3Client {
 public:
  S3Client();

  // `action` completes "cannot ... URL". `call` builds its request anew each time.
  template <typename Call>
  auto Try(std::string_view action, const std::filesystem::path& url, absl::Duration patience,
           const Call& call) {
    decltype(call(client_)) outcome;
    absl::Status status = Repeat(action, url, patience, [&] {
      outcome = call(client_);
      return outcome.IsSuccess() ? nullptr : &outcome.GetError();
    });
    using Result = absl::StatusOr<std::decay_t<decltype(outcome.GetResult())>>;
    return status.ok() ? Result(outcome.GetResultWithOwnership()) : Result(std::move(status));
  }

 private:
  // Since the store last answered.
  struct Outage {
    absl::Time start = absl::InfinitePast();
    absl::Time latest = absl::InfinitePast();  // Of its failures.
    absl::Status error;
  };

  absl::Status Repeat(std::string_view action, const std::filesystem::path& url,
                      absl::Duration patience,
                      absl::FunctionRef<const Aws::S3::S3Error*()> attempt);

  Aws::S3::S3Client client_;
  absl::Mutex mutex_;
  Outage outage_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_OBJECTS_S3_CLIENT_H_
