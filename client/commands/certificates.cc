#include "client/commands/certificates.h"

#include <arpa/inet.h>
#include <openssl/bio.h>
#include <openssl/bn.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

template <typename T, auto Free>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;
using Extensions = std::vector<std::pair<int, std::string>>;

struct Identity {
  Key key;
  Certificate certificate;
};

absl::Status Check(bool ok) {
  if (ok) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return absl::InternalError(
      absl::StrCat("OpenSSL cannot make a certificate: ", reason != nullptr ? reason : "unknown"));
}

bool IsHostName(std::string_view name) {
  absl::ConsumePrefix(&name, "*.");
  const std::vector<std::string_view> labels = absl::StrSplit(name, '.');
  const auto is_label = [](std::string_view label) {
    return !label.empty() && label.size() <= 63 && std::ranges::all_of(label, [](char c) {
      return absl::ascii_isalnum(c) || c == '-' || c == '_';
    });
  };
  return name.size() <= 253 && std::ranges::all_of(labels, is_label) &&
         !std::ranges::all_of(labels.back(), absl::ascii_isdigit);
}

absl::StatusOr<std::string> AlternativeName(const std::string& host) {
  const std::string address(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  in6_addr parsed{};
  if (inet_pton(AF_INET, address.c_str(), &parsed) == 1 ||
      inet_pton(AF_INET6, address.c_str(), &parsed) == 1) {
    return "IP:" + address;
  }
  if (IsHostName(host)) return "DNS:" + host;
  return absl::InvalidArgumentError(
      absl::StrCat("'", host, "' is not a host's name or IP address. Give it without a port."));
}

// With no `issuer`, it signs itself.
absl::StatusOr<Identity> Issue(const std::string& name, const Extensions& extensions, int days,
                               const Identity* issuer) {
  Identity made{Key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")), Certificate(X509_new())};
  const Owned<BIGNUM, BN_free> serial(BN_new());
  ZEROD_RETURN_IF_ERROR(Check(made.key && made.certificate && serial));
  const Identity& signer = issuer != nullptr ? *issuer : made;
  X509* certificate = made.certificate.get();
  ZEROD_RETURN_IF_ERROR(Check(
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      BN_rand(serial.get(), 127, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1 &&
      BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) != nullptr &&
      // From yesterday, for machines whose clocks are behind.
      X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, nullptr) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, made.key.get()) == 1));
  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()));
    ZEROD_RETURN_IF_ERROR(Check(extension && X509_add_ext(certificate, extension.get(), -1) == 1));
  }
  ZEROD_RETURN_IF_ERROR(Check(X509_sign(certificate, signer.key.get(), EVP_sha256()) > 0));
  return made;
}

template <typename Write>
absl::StatusOr<std::string> Pem(const Write& write) {
  const Owned<BIO, BIO_free_all> memory(BIO_new(BIO_s_mem()));
  ZEROD_RETURN_IF_ERROR(Check(memory && write(memory.get()) == 1));
  std::string text(BIO_ctrl_pending(memory.get()), '\0');
  const int size = static_cast<int>(text.size());
  ZEROD_RETURN_IF_ERROR(Check(BIO_read(memory.get(), text.data(), size) == size));
  return text;
}

absl::StatusOr<std::string> CertificatePem(const Identity& identity) {
  return Pem([&](BIO* out) { return PEM_write_bio_X509(out, identity.certificate.get()); });
}

}  // namespace

absl::StatusOr<Certificates> MakeCertificates(const std::vector<std::string>& hosts, int days) {
  std::vector<std::string> names;
  for (const std::string& host : hosts) {
    ZEROD_ASSIGN_OR_RETURN(names.emplace_back(), AlternativeName(host));
  }
  ZEROD_ASSIGN_OR_RETURN(const Identity authority,
                         Issue("zerod cluster authority",
                               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                {NID_key_usage, "critical,keyCertSign"},
                                {NID_subject_key_identifier, "hash"}},
                               days, nullptr));
  ZEROD_ASSIGN_OR_RETURN(const Identity server,
                         Issue("zerod coordinator",
                               {{NID_basic_constraints, "critical,CA:FALSE"},
                                {NID_key_usage, "critical,digitalSignature"},
                                {NID_ext_key_usage, "serverAuth"},
                                {NID_subject_key_identifier, "hash"},
                                {NID_authority_key_identifier, "keyid:always"},
                                {NID_subject_alt_name, absl::StrJoin(names, ",")}},
                               days, &authority));
  Certificates pem;
  ZEROD_ASSIGN_OR_RETURN(pem.authority, CertificatePem(authority));
  ZEROD_ASSIGN_OR_RETURN(pem.certificate, CertificatePem(server));
  ZEROD_ASSIGN_OR_RETURN(pem.key, Pem([&](BIO* out) {
                           return PEM_write_bio_PrivateKey(out, server.key.get(), nullptr, nullptr,
                                                           0, nullptr, nullptr);
                         }));
  return pem;
}

}  // namespace zerod
