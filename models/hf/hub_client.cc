#include "models/hf/hub_client.h"

#include <curl/curl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "storage/files.h"

namespace zerod {
namespace {

constexpr std::string_view kAnswered = " answered HTTP ";
constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 5;  // In a row that bring no new byte.
constexpr long kPassingCodes[] = {408, 429, 500, 502, 503, 504};
constexpr absl::Duration kLongestBackoff = absl::Seconds(8);
constexpr absl::Duration kLongestWait = absl::Minutes(10);  // That a server may ask for.
constexpr size_t kMaxListingBytes = 16 << 20;

using CurlString = std::unique_ptr<char, decltype(&curl_free)>;

// "scheme://host:port". Messages name this and not the URL, which may hold a signature.
std::string Origin(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0);
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const CurlString owner(text, curl_free);
    return absl::AsciiStrToLower(text == nullptr ? "" : text);
  };
  return absl::StrCat(part(CURLUPART_SCHEME), "://", part(CURLUPART_HOST), ":",
                      part(CURLUPART_PORT));
}

long ResponseCode(CURL* curl) {
  long code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  return code;
}

bool IsPlainName(std::string_view name) {
  return !name.empty() && name.size() <= 128 && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_';
  });
}

absl::StatusOr<std::string> Digest(const EVP_MD* kind, std::string_view prefix, const File& file) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  if (EVP_DigestInit(context.get(), kind) != 1) return absl::InternalError("OpenSSL cannot hash");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  ZEROD_RETURN_IF_ERROR(file.ReadPieces(0, file.size(), [&](std::string_view piece) {
    EVP_DigestUpdate(context.get(), piece.data(), piece.size());
    return absl::OkStatus();
  }));
  std::string digest(EVP_MD_get_size(kind), '\0');
  EVP_DigestFinal(context.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

// The hub's ETag is the SHA-256 of a large file, and Git's id of a small one. A mirror's may be a
// plain SHA-1, or no checksum at all.
absl::StatusOr<bool> Matches(const File& file, const RemoteFile& remote) {
  if (remote.size.has_value() && *remote.size != file.size()) return false;
  if (remote.etag.size() == 64) {
    ZEROD_ASSIGN_OR_RETURN(const std::string sha256, Digest(EVP_sha256(), "", file));
    return sha256 == remote.etag;
  }
  if (remote.etag.size() != 40) return true;
  for (const std::string& prefix : {absl::StrCat("blob ", file.size()) + '\0', std::string()}) {
    ZEROD_ASSIGN_OR_RETURN(const std::string sha1, Digest(EVP_sha1(), prefix, file));
    if (sha1 == remote.etag) return true;
  }
  return false;
}

}  // namespace

bool IsHttpError(const absl::Status& status) {
  return absl::StrContains(status.message(), kAnswered);
}

struct HubClient::Transfer {
  HubClient& client;
  const RemoteFile& remote;
  // Where the body goes. With neither, it is a HEAD request.
  File* file = nullptr;
  std::string* text = nullptr;
  int64_t response_bytes = 0;  // Of the current response's body.
  absl::Status failure;        // Why a callback gave up.
  bool may_pass = false;       // Whether the latest request's error is worth a retry.

  bool is_head() const { return file == nullptr && text == nullptr; }
  int64_t done() const { return file == nullptr ? 0 : file->size(); }

  static size_t OnData(char* data, size_t, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    const long code = ResponseCode(transfer.client.curl_.get());
    if (transfer.is_head() || (code != 200 && code != 206)) return size;
    if (transfer.text != nullptr) {
      if (transfer.text->append(data, size).size() <= kMaxListingBytes) return size;
      transfer.failure = absl::DataLossError(transfer.remote.name + " is over 16 MiB");
      return CURL_WRITEFUNC_ERROR;
    }
    // A server that ignores the range answers 200, and starts again.
    const int64_t offset = code == 206 ? transfer.done() : transfer.response_bytes;
    transfer.response_bytes += size;
    transfer.failure = transfer.file->WriteAt(offset, {data, size});
    if (transfer.done() > transfer.remote.size.value_or(transfer.done())) {
      transfer.failure = absl::DataLossError(
          absl::StrCat("the server sent more of ", transfer.remote.name, " than it announced"));
    }
    return transfer.failure.ok() ? size : CURL_WRITEFUNC_ERROR;
  }

  static int OnProgress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& transfer = *static_cast<Transfer*>(self);
    const DownloadProgress& progress = transfer.client.progress_;
    if (!progress ||
        progress(transfer.remote.name, transfer.done(), transfer.remote.size.value_or(0))) {
      return 0;
    }
    transfer.failure = absl::CancelledError("the download was cancelled");
    return 1;
  }
};

HubClient::HubClient(HubSettings settings, DownloadProgress progress, RetryWait wait)
    : settings_(std::move(settings)),
      progress_(std::move(progress)),
      wait_(std::move(wait)),
      curl_(curl_easy_init(), curl_easy_cleanup) {}

absl::StatusOr<RemoteFile> HubClient::Describe(std::string_view repo, std::string_view revision,
                                               std::string_view name, bool retry) {
  RemoteFile remote{.name = std::string(name)};
  remote.url = absl::StrCat(settings_.endpoint, "/", repo, "/resolve/", Escape(revision), "/",
                            absl::StrReplaceAll(Escape(name), {{"%2F", "/"}}));
  Transfer transfer{*this, remote};
  ZEROD_RETURN_IF_ERROR(retry ? RequestWithRetries(remote.url, transfer)
                              : Request(remote.url, transfer));

  remote.commit = Header("X-Repo-Commit");
  remote.etag = Header("X-Linked-Etag");
  if (remote.etag.empty()) remote.etag = Header("ETag");
  remote.etag = std::string(absl::StripPrefix(remote.etag, "W/"));
  std::erase(remote.etag, '"');
  if (!IsPlainName(remote.commit) || !IsPlainName(remote.etag)) {
    return absl::UnavailableError(
        absl::StrCat(Origin(settings_.endpoint),
                     " does not answer like a model hub: it gave no valid commit or "
                     "ETag. Check HF_ENDPOINT and your proxy"));
  }
  int64_t size = 0;
  if (absl::SimpleAtoi(Header("X-Linked-Size"), &size) ||
      (ResponseCode(curl_.get()) == 200 && absl::SimpleAtoi(Header("Content-Length"), &size))) {
    remote.size = size;
  }
  return remote;
}

absl::StatusOr<std::vector<std::string>> HubClient::List(std::string_view repo,
                                                         std::string_view revision,
                                                         std::string_view folder) {
  const RemoteFile remote{.name = "the list of files",
                          .url = absl::StrCat(settings_.endpoint, "/api/models/", repo, "/tree/",
                                              Escape(revision), folder.empty() ? "" : "/", folder)};
  std::string text;
  Transfer transfer{.client = *this, .remote = remote, .text = &text};
  if (absl::Status status = RequestWithRetries(remote.url, transfer);
      !status.ok() && (transfer.may_pass || !IsHttpError(status))) {
    return status;
  }
  std::vector<std::string> paths;
  const auto entries = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!entries.is_array()) return paths;
  for (const nlohmann::json& entry : entries) {
    const auto path = entry.find("path");
    if (path != entry.end() && path->is_string()) paths.push_back(path->get<std::string>());
  }
  return paths;
}

absl::Status HubClient::Download(const RemoteFile& remote, const std::filesystem::path& target) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(target));
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(staged.path()));
  // Nobody writes to the kept part, so processes need no lock to share it.
  const std::filesystem::path kept = target.native() + ".zerod.incomplete";
  if (const absl::StatusOr<File> part = File::Open(kept); part.ok()) {
    ZEROD_RETURN_IF_ERROR(part->ReadPieces(
        0, part->size(), [&](std::string_view bytes) { return file.Append(bytes); }));
    RemoveAll(kept).IgnoreError();
  }
  Transfer transfer{*this, remote, &file};
  const bool whole = file.size() > 0 && file.size() >= remote.size.value_or(file.size() + 1);
  if (absl::Status status = whole ? absl::OkStatus() : RequestWithRetries(remote.url, transfer);
      !status.ok()) {
    if (transfer.may_pass && file.size() > 0) {
      FileSystem::Real().Rename(staged.path(), kept).IgnoreError();
    }
    return status;
  }
  ZEROD_ASSIGN_OR_RETURN(const bool intact, Matches(file, remote));
  if (!intact) {
    return absl::DataLossError(absl::StrCat(
        remote.name, " arrived with the wrong size or checksum. Run the command again"));
  }
  ZEROD_RETURN_IF_ERROR(file.Sync());
  // Another process may have fetched the same file first, and removed this copy as abandoned.
  if (absl::Status status = staged.Publish(); !status.ok() && !IsFile(target)) return status;
  staged.RemoveAbandoned();
  return absl::OkStatus();
}

absl::Status HubClient::RequestWithRetries(const std::string& url, Transfer& transfer) {
  for (int retries = 0;;) {
    const int64_t before = transfer.done();
    absl::Status status = Request(url, transfer);
    if (status.ok() || !transfer.may_pass) return status;
    if (transfer.done() > before) {
      retries = 0;
      continue;
    }
    if (retries == kMaxRetries) return status;
    const absl::Duration length =
        RequestedWait().value_or(std::min(absl::Seconds(1 << retries), kLongestBackoff));
    if (length > kLongestWait) {
      return absl::UnavailableError(absl::StrCat(status.message(), ", and asks for a wait of ",
                                                 absl::FormatDuration(length)));
    }
    if (!wait_) {
      absl::SleepFor(length);
    } else if (!wait_(status.message(), length)) {
      return status;
    }
    ++retries;
  }
}

// The hub's header is `RateLimit: "resolvers";r=0;t=55`: requests left, and seconds until there are
// more. The extra second makes up for the server's rounding.
std::optional<absl::Duration> HubClient::RequestedWait() const {
  const std::string limit = absl::StrReplaceAll(Header("RateLimit"), {{" ", ""}});
  const std::pair<std::string_view, std::string_view> used_up = absl::StrSplit(limit, ";r=0;t=");
  const std::string_view reset = used_up.second.substr(0, used_up.second.find_first_of(";,"));
  curl_off_t seconds = 0;
  if (ResponseCode(curl_.get()) != 429 || !absl::SimpleAtoi(reset, &seconds)) {
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
  }
  if (seconds <= 0) return std::nullopt;
  return absl::Seconds(seconds) + absl::Seconds(1);
}

absl::Status HubClient::Request(std::string url, Transfer& transfer) {
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    ZEROD_RETURN_IF_ERROR(RequestOnce(url, transfer));
    const long code = ResponseCode(curl_.get());
    if (code == 200 || code == 206) return absl::OkStatus();
    char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next != nullptr) {
      // The hub describes a large file in its redirect; the store behind it knows no checksum.
      if (transfer.is_head() && !Header("X-Linked-Etag").empty()) return absl::OkStatus();
      url = next;
      continue;
    }
    const std::string answer =
        absl::StrCat(Origin(url), kAnswered, code, " for ", transfer.remote.name);
    transfer.may_pass = std::ranges::count(kPassingCodes, code) > 0;
    if (Header("X-Error-Code") == "GatedRepo") return absl::PermissionDeniedError(answer);
    if (code == 401 || code == 403) return absl::UnauthenticatedError(answer);
    return code == 404 ? absl::NotFoundError(answer) : absl::UnavailableError(answer);
  }
  return absl::UnavailableError(absl::StrCat(Origin(url), " redirects without end"));
}

absl::Status HubClient::RequestOnce(const std::string& url, Transfer& transfer) {
  CURL* curl = curl_.get();
  const bool head = transfer.is_head();
  const long timeout =
      head ? settings_.metadata_timeout_seconds : settings_.download_timeout_seconds;
  const auto set_if_any = [&](CURLoption option, const std::string& value) {
    if (!value.empty()) curl_easy_setopt(curl, option, value.c_str());
  };
  char detail[CURL_ERROR_SIZE] = "";
  transfer.response_bytes = 0;
  transfer.may_pass = false;
  if (transfer.text != nullptr) transfer.text->clear();

  curl_easy_reset(curl);  // Keeps the open connections.
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "zerod");
  curl_easy_setopt(curl, CURLOPT_NOBODY, head ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, timeout);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, head ? timeout : 0L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::OnData);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Transfer::OnProgress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  set_if_any(CURLOPT_CAINFO, settings_.ca_file);
  set_if_any(CURLOPT_CAPATH, settings_.ca_dir);
  set_if_any(CURLOPT_PROXY_CAINFO, settings_.ca_file);
  set_if_any(CURLOPT_PROXY_CAPATH, settings_.ca_dir);
  if (url.starts_with("http://")) set_if_any(CURLOPT_PROXY, settings_.http_proxy);
  if (transfer.done() > 0) set_if_any(CURLOPT_RANGE, absl::StrCat(transfer.done(), "-"));
  if (!settings_.token.empty() && Origin(url) == Origin(settings_.endpoint)) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  const CURLcode result = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);

  ZEROD_RETURN_IF_ERROR(transfer.failure);
  if (result == CURLE_OK) return absl::OkStatus();
  const bool untrusted =
      result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
  transfer.may_pass = !untrusted;
  return absl::UnavailableError(
      absl::StrCat("cannot get ", transfer.remote.name, " from ", Origin(url), ": ",
                   detail[0] != '\0' ? detail : curl_easy_strerror(result),
                   untrusted ? " (SSL_CERT_FILE names the certificates to trust)" : ""));
}

std::string HubClient::Escape(std::string_view text) const {
  return CurlString(curl_easy_escape(curl_.get(), std::string(text).c_str(), 0), curl_free).get();
}

std::string HubClient::Header(const char* name) const {
  curl_header* header = nullptr;
  const CURLHcode result = curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &header);
  return result == CURLHE_OK ? header->value : "";
}

}  // namespace zerod
