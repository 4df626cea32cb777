#include "storage/objects/s3_client.h"

#include <aws/core/Aws.h>
#include <aws/core/client/DefaultRetryStrategy.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <tuple>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/url.h"

namespace zerod {
namespace {

// The SDK stays up until the process ends, since threads may outlive main().
Aws::S3::S3ClientConfiguration StartSdk() {
  Aws::SDKOptions options;
  options.httpOptions.installSigPipeHandler = true;
  Aws::InitAPI(options);
  Aws::S3::S3ClientConfiguration config;
  for (const char* variable : {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}) {
    const char* endpoint = std::getenv(variable);
    if (endpoint == nullptr || *endpoint == 0) continue;
    config.endpointOverride = endpoint;
    config.useVirtualAddressing = false;  // Such a store seldom has a host name for each bucket.
  }
  for (const char* variable :
       {"AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    const char* bundle = std::getenv(variable);
    if (bundle != nullptr && config.caFile.empty()) config.caFile = bundle;
  }
  config.allowSystemProxy = true;
  config.connectTimeoutMs = 5'000;
  config.requestTimeoutMs = 20'000;  // With no byte moved.
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(/*maxRetries=*/0);
  // Many stores other than Amazon's reject the trailers that carry the optional checksums.
  config.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  return config;
}

// It leaves out a store's own message, which may quote the request and its key.
absl::Status StatusOf(const Aws::S3::S3Error& error, std::string_view action,
                      const std::filesystem::path& url) {
  const int http = static_cast<int>(error.GetResponseCode());
  const std::string& name = error.GetExceptionName();
  const auto failure = [&](absl::StatusCode code, const auto&... why) {
    return absl::Status(code, absl::StrCat("cannot ", action, " ", url.native(), ": ", why...));
  };
  const std::string answer = absl::StrCat("HTTP ", http, name.empty() ? "" : ", ", name);
  using enum absl::StatusCode;
  if (error.GetErrorType() == Aws::S3::S3Errors::NETWORK_CONNECTION)
    return failure(kUnavailable, "the store does not answer (", error.GetMessage(), ")");
  if (http < 0) return failure(kFailedPrecondition, error.GetMessage());
  if (http >= 500 || http == 429 || http == 408 || name == "RequestTimeout" ||
      name == "ExpiredToken")
    return failure(kUnavailable, "the store is busy or failing (", answer, ")");
  if (name == "NoSuchBucket")
    return failure(kFailedPrecondition, "there is no bucket ", S3Name(url).bucket);
  if (http == 401 || http == 403) {
    return failure(
        kPermissionDenied, "the store refuses the credentials (", answer,
        "). Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and their rights");
  }
  if (http == 404) return failure(kNotFound, "it is not there");
  if (http == 412) return failure(kAborted, "it was replaced meanwhile");
  return failure(kFailedPrecondition, answer,
                 http == 301 ? ". Set AWS_REGION to the bucket's" : "");
}

}  // namespace

S3Name::S3Name(const std::filesystem::path& url) {
  const std::string_view rest = absl::StripSuffix(absl::StripPrefix(url.native(), kUrlScheme), "/");
  std::tie(bucket, key) =
      std::pair<std::string, std::string>(absl::StrSplit(rest, absl::MaxSplits('/', 1)));
}

std::filesystem::path S3Name::UrlOf(std::string_view other_key) const {
  return absl::StrCat(kUrlScheme, bucket, "/", other_key);
}

S3Client::S3Client() : client_(StartSdk()) {}

// An outage is waited for once: the calls in it share their patience. After that a call makes one
// attempt, or none if it follows directly on one that has failed.
absl::Status S3Client::Repeat(std::string_view action, const std::filesystem::path& url,
                              absl::Duration patience,
                              absl::FunctionRef<const Aws::S3::S3Error*()> attempt) {
  constexpr absl::Duration kLongestPause = absl::Seconds(5);
  constexpr absl::Duration kDirectly = absl::Milliseconds(500);
  constexpr absl::Duration kOutageMayHaveEnded = absl::Minutes(1);
  absl::Time since = absl::Now();
  {
    const absl::MutexLock lock(mutex_);
    const absl::Duration quiet = since - outage_.latest;
    if (quiet < kDirectly && since - outage_.start > patience) return outage_.error;
    if (quiet < kOutageMayHaveEnded) since = outage_.start;
  }
  bool has_told = false;
  for (absl::Duration pause = absl::Milliseconds(50);; pause = std::min(2 * pause, kLongestPause)) {
    const Aws::S3::S3Error* error = attempt();
    absl::Status status = error == nullptr ? absl::OkStatus() : StatusOf(*error, action, url);
    const bool is_down = absl::IsUnavailable(status);
    {
      const absl::MutexLock lock(mutex_);
      outage_ = is_down ? Outage{since, absl::Now(), status} : Outage();
    }
    if (!is_down || absl::Now() - since > patience) return status;
    if (pause == kLongestPause && !std::exchange(has_told, true)) {
      absl::FPrintF(stderr, "zerod: %s. Retrying for up to %s\n", status.message(),
                    absl::FormatDuration(patience));
    }
    absl::SleepFor(pause * absl::Uniform(absl::BitGen(), 0.5, 1.0));
  }
}

}  // namespace zerod
