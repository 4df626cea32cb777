#ifndef ZEROD_TESTS_MONITORING_HTTP_CLIENT_H_
#define ZEROD_TESTS_MONITORING_HTTP_CLIENT_H_

#include <curl/curl.h>

#include <string>

#include "nlohmann/json.hpp"

namespace zerod {

struct HttpReply {
  long status = 0;  // 0 if there was no answer.
  std::string headers;
  std::string body;

  nlohmann::json json() const { return nlohmann::json::parse(body); }
};

struct HttpCall {
  std::string token;  // Empty: no header.
  std::string method = "GET";
  std::string ca_file;
};

inline HttpReply Fetch(const std::string& url, const HttpCall& call = {}) {
  constexpr curl_write_callback kAppend = [](char* data, size_t, size_t size, void* text) {
    static_cast<std::string*>(text)->append(data, size);
    return size;
  };
  HttpReply reply;
  CURL* curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, 120L);
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, call.method.c_str());
  if (!call.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, call.token.c_str());
  }
  if (!call.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, call.ca_file.c_str());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, kAppend);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &reply.headers);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, kAppend);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply.body);
  if (curl_easy_perform(curl) == CURLE_OK) {
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  }
  curl_easy_cleanup(curl);
  return reply;
}

}  // namespace zerod

#endif  // ZEROD_TESTS_MONITORING_HTTP_CLIENT_H_
