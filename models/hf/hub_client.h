// HTTP requests for the files of a hub repository.

#ifndef ZEROD_MODELS_HF_HUB_CLIENT_H_
#define ZEROD_MODELS_HF_HUB_CLIENT_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "models/hf/hub.h"
#include "models/hf/hub_settings.h"

namespace zerod {

struct RemoteFile {
  std::string name;
  std::string url;
  std::string commit;  // Like `etag`, safe as a file name.
  std::string etag;
  std::optional<int64_t> size;
};

// Tells a server's answer from a failure of the local file system, which may have the same code.
bool IsHttpError(const absl::Status& status);

// Errors: NotFound for a 404, PermissionDenied for a gated repository, Unauthenticated for any
// other refusal, Unavailable for the network or the server, DataLoss for a wrong checksum.
// It retries as huggingface_hub does: what may pass, five times, and no sooner than the server
// asks.
class HubClient {
 public:
  HubClient(HubSettings settings, DownloadProgress progress, RetryWait wait);

  absl::StatusOr<RemoteFile> Describe(std::string_view repo, std::string_view revision,
                                      std::string_view name, bool retry = true);
  // The paths in a folder of the repository. None if there is no such folder, or if the server is
  // a mirror that cannot list one.
  absl::StatusOr<std::vector<std::string>> List(std::string_view repo, std::string_view revision,
                                                std::string_view folder);
  // Resumes a broken transfer, also one that an earlier call gave up. `target` appears only when
  // its size and checksum are right.
  absl::Status Download(const RemoteFile& remote, const std::filesystem::path& target);

  // Of the latest response. Empty if it has none of that name.
  std::string Header(const char* name) const;

 private:
  struct Transfer;

  // Follows redirects itself, so that the token goes to the endpoint and nowhere else.
  absl::Status Request(std::string url, Transfer& transfer);
  absl::Status RequestOnce(const std::string& url, Transfer& transfer);
  absl::Status RequestWithRetries(const std::string& url, Transfer& transfer);
  std::optional<absl::Duration> RequestedWait() const;
  std::string Escape(std::string_view text) const;

  HubSettings settings_;
  DownloadProgress progress_;
  RetryWait wait_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_HUB_CLIENT_H_
