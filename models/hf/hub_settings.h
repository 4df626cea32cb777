// Where the model hub and its cache are, and how to reach it.

#ifndef ZEROD_MODELS_HF_HUB_SETTINGS_H_
#define ZEROD_MODELS_HF_HUB_SETTINGS_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace zerod {

// What huggingface_hub takes from the environment. An empty string means not set.
struct HubSettings {
  static absl::StatusOr<HubSettings> FromEnvironment();

  std::string endpoint;  // With no final slash.
  std::string token;
  bool anonymous = false;       // There is no token because none may be sent.
  std::filesystem::path cache;  // Absolute.
  bool offline = false;
  // How long the server may be silent.
  int metadata_timeout_seconds = 0;
  int download_timeout_seconds = 0;
  std::string ca_file;
  std::string ca_dir;
  // libcurl reads the other proxy variables itself, but not HTTP_PROXY.
  std::string http_proxy;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_HUB_SETTINGS_H_
