#include "rpc/tokens.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace zerod {
namespace {

const unsigned char* Bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

std::string RankScope(std::string_view job_id, int64_t generation) {
  return absl::StrCat("job/", job_id, "/", generation);
}

std::string TaskScope(uint64_t task_id) { return absl::StrCat("task/", task_id); }

bool IsChildScope(std::string_view scope) {
  return scope.starts_with("job/") || scope.starts_with("task/");
}

std::string Hmac(std::string_view key, std::string_view text) {
  std::string code(SHA256_DIGEST_LENGTH, '\0');
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), Bytes(text), text.size(),
       reinterpret_cast<unsigned char*>(code.data()), nullptr);
  return code;
}

std::string DeriveToken(std::string_view token, std::string_view scope) {
  return absl::StrCat(scope, ":", absl::BytesToHexString(Hmac(token, scope)));
}

std::string_view ScopeOf(std::string_view token) {
  const size_t colon = token.rfind(':');
  return token.substr(0, colon == std::string_view::npos ? 0 : colon);
}

std::string HashOfToken(std::string_view token) {
  std::string hash(SHA256_DIGEST_LENGTH, '\0');
  SHA256(Bytes(token), token.size(), reinterpret_cast<unsigned char*>(hash.data()));
  return hash;
}

bool SecretsEqual(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace zerod
