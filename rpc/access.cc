#include "rpc/access.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "rpc/tokens.h"

namespace zerod {
namespace {

constexpr size_t kShortestToken = 16;

// gRPC would only say that it cannot listen.
absl::Status CheckKeyPair(const Access& access) {
  const auto reader = [](const std::string& text) {
    return std::unique_ptr<BIO, decltype(&BIO_free)>(
        BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
  };
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(
      PEM_read_bio_X509(reader(access.certificate()).get(), nullptr, no_password, nullptr),
      X509_free);
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(reader(access.key()).get(), nullptr, no_password, nullptr),
      EVP_PKEY_free);
  const auto refuse = [](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat(words...));
  };
  if (!certificate) return refuse(access.certificate_file(), " holds no certificate in PEM form");
  if (!key) return refuse(access.key_file(), " holds no unencrypted key in PEM form");
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return refuse(access.key_file(), " is not the key of ", access.certificate_file());
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    return refuse(access.certificate_file(), " has expired");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Access> Access::Load(const std::string& credentials, bool insecure) {
  Access access;
  access.folder_ = credentials;
  access.insecure_ = insecure;
  if (credentials.empty()) {
    ZEROD_ASSIGN_OR_RETURN(const std::string token, TokenFromEnvironment());
    access.holders_.push_back({token, Role::kAll});
    const std::string viewer = Variable(kViewerTokenVariable);
    if (viewer.empty()) return access;
    if (!IsToken(viewer)) {
      return absl::InvalidArgumentError(
          absl::StrCat(kViewerTokenVariable, " must be printable ASCII, with no spaces"));
    }
    access.holders_.push_back({viewer, Role::kViewer});
    return access;
  }
  ZEROD_RETURN_IF_ERROR(access.ReadTokens("viewer", Role::kViewer));
  // Compatibility: in release 0.1 these tokens could do everything.
  ZEROD_RETURN_IF_ERROR(access.ReadTokens("operator", Role::kAdministrator));
  ZEROD_RETURN_IF_ERROR(access.ReadTokens("worker", Role::kWorker));
  if (insecure) return access;
  ZEROD_ASSIGN_OR_RETURN(access.certificate_, ReadCredential(credentials, kCertificateFile));
  ZEROD_ASSIGN_OR_RETURN(access.key_, ReadCredential(credentials, kKeyFile));
  ZEROD_RETURN_IF_ERROR(CheckKeyPair(access));
  return access;
}

absl::Status Access::ReadTokens(std::string_view name, Role role) {
  const std::string file = absl::StrCat(name, ".token");
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadCredential(folder_, file));
  const auto refuse = [&](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat(folder_, "/", file, words...));
  };
  const size_t before = holders_.size();
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view token = absl::StripAsciiWhitespace(line);
    if (token.empty() || token.starts_with('#')) continue;
    if (!IsToken(token) || token.size() < kShortestToken) {
      return refuse(", line ", number, ": a token is at least ", kShortestToken,
                    " printable ASCII characters, with no spaces");
    }
    for (const Holder& holder : holders_) {
      if (holder.token != token || holder.role == role) continue;
      return refuse(", line ", number, ": that token has the role ", holder.name, " too");
    }
    holders_.push_back({std::string(token), role, std::string(name)});
  }
  return holders_.size() > before ? absl::OkStatus() : refuse(" holds no token");
}

Principal Access::Identify(std::string_view header) const {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view token =
      absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size()) : "";
  for (const Holder& holder : holders_) {
    if (SecretsEqual(holder.token, token)) return {.role = holder.role, .name = holder.name};
  }
  const std::string_view scope = ScopeOf(token);
  for (const Holder& holder : holders_) {
    const bool is_worker = holder.role == Role::kWorker || holder.role == Role::kAll;
    if (is_worker && IsChildScope(scope) && SecretsEqual(DeriveToken(holder.token, scope), token))
      return {.role = Role::kChild, .scope = std::string(scope)};
  }
  return {.role = Role::kStranger, .token_hash = HashOfToken(token)};
}

absl::StatusOr<Address> Access::ListenAddress(std::string_view address) const {
  ZEROD_ASSIGN_OR_RETURN(Address parsed, ParseAddress(address));
  if (parsed.loopback || tls() || insecure_) return parsed;
  return absl::InvalidArgumentError(absl::StrCat(
      "'", address, "' is not on loopback, and tokens would cross the network unencrypted: give ",
      "--credentials for TLS, or --insecure"));
}

std::string Access::certificate_file() const {
  return absl::StrCat(folder_, "/", kCertificateFile);
}

std::string Access::key_file() const { return absl::StrCat(folder_, "/", kKeyFile); }

std::shared_ptr<const Access> LiveAccess::current() const {
  const absl::MutexLock lock(mutex_);
  return current_;
}

std::string LiveAccess::Reload() {
  const std::shared_ptr<const Access> before = current();
  absl::StatusOr<Access> now = before->LoadAgain();
  const bool is_news = std::exchange(last_, now.status()) != now.status();
  if (!now.ok()) {
    return is_news ? absl::StrCat("warning: the credentials stay as they were: ", last_.message())
                   : "";
  }
  if (*now == *before) return "";
  const absl::MutexLock lock(mutex_);
  current_ = std::make_shared<Access>(*std::move(now));
  return "reloaded the credentials";
}

}  // namespace zerod
