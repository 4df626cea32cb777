#include "models/hf/hub_settings.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// The value of the first variable that has one.
std::string Env(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (std::string value = Variable(name); !value.empty()) return value;
  }
  return fallback;
}

bool EnvFlag(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToUpper(Env(names));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

// $NAME and ${NAME}. As in Python's os.path.expandvars(), one that is not set stays.
std::string ExpandVariables(std::string text) {
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const bool braced = text[at + 1] == '{';
    const size_t begin = at + (braced ? 2 : 1);
    size_t end = begin;
    while (is_word(text[end])) ++end;
    const std::optional<std::string> value = FindVariable(text.substr(begin, end - begin).c_str());
    if (value && (!braced || text[end++] == '}')) {
      text.replace(at, end - at, *value);
      at += value->size();
    } else {
      ++at;
    }
  }
  return text;
}

fs::path EnvPath(std::initializer_list<const char*> names, const fs::path& fallback) {
  std::string value = Env(names, fallback);
  if (value == "~" || value.starts_with("~/")) value.replace(0, 1, Env({"HOME"}, "."));
  return ExpandVariables(std::move(value));
}

absl::StatusOr<int> EnvSeconds(const char* name) {
  const std::string text = Env({name}, "10");
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(text, &seconds) || seconds <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is '", text, "', but must be a positive whole number of seconds"));
  }
  return std::min<int64_t>(seconds, 600);
}

absl::StatusOr<std::string> FindToken(const fs::path& home) {
  std::string token = Env({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = EnvPath({"HF_TOKEN_PATH"}, home / "token");
  if (token.empty() && IsFile(file)) {
    ZEROD_ASSIGN_OR_RETURN(token, ReadFile(file));
  }
  absl::StripAsciiWhitespace(&token);
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat("the token in HF_TOKEN or ", file.string(),
                                                   " must be one word of plain ASCII"));
  }
  return token;
}

}  // namespace

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  HubSettings settings;
  settings.endpoint = Env({"HF_ENDPOINT"}, "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    return absl::InvalidArgumentError("HF_ENDPOINT must begin with https:// or http://");
  }
  const fs::path home =
      EnvPath({"HF_HOME"}, EnvPath({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  settings.cache = fs::absolute(EnvPath({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"));
  settings.anonymous = EnvFlag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"});
  if (!settings.anonymous) {
    ZEROD_ASSIGN_OR_RETURN(settings.token, FindToken(home));
  }
  settings.offline = EnvFlag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  ZEROD_ASSIGN_OR_RETURN(settings.metadata_timeout_seconds, EnvSeconds("HF_HUB_ETAG_TIMEOUT"));
  ZEROD_ASSIGN_OR_RETURN(settings.download_timeout_seconds, EnvSeconds("HF_HUB_DOWNLOAD_TIMEOUT"));
  settings.ca_file = Env({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.ca_dir = Env({"SSL_CERT_DIR"});
  if (IsDirectory(settings.ca_file)) settings.ca_dir = std::exchange(settings.ca_file, "");
  settings.http_proxy = Env({"http_proxy", "HTTP_PROXY"});
  return settings;
}

}  // namespace zerod
