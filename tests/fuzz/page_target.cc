#include <arpa/inet.h>
#include <sys/socket.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/monitor/monitor.h"
#include "storage/descriptor.h"
#include "tests/fuzz/targets.h"
#include "tests/server/monitor/made_up_cluster.h"

namespace zerod::fuzz {
namespace {

constexpr char kViewer[] = "Bearer the-token";
constexpr char kPrivateName[] = "only-for-viewers";

std::vector<std::string> PageSeeds() {
  std::vector<std::string> seeds;
  for (const char* path : {"", "app.js", "metrics", "api/cluster?search=only+%231", "api/workers",
                           "api/job?id=1", "api/setup?id=1", "api/log?id=1&rank=1",
                           "api/curves?id=1&from=5&to=900", "api/events?id=1&after=1"}) {
    seeds.push_back(absl::StrCat("GET /", path, " HTTP/1.1\r\nHost: h\r\nAuthorization: ", kViewer,
                                 "\r\nAccept: */*\r\nRange: bytes=0-\r\n\r\n"));
  }
  return seeds;
}

HttpServer* ServePage() {
  auto* const cluster = new MadeUpCluster;
  cluster->last_step = 1500;
  cluster->events.resize(3);
  v1::Job& job = cluster->AddJob();
  job.set_name(kPrivateName);
  job.mutable_status()->set_events(std::ssize(cluster->events));
  const auto check = [](std::string_view authorization) {
    return authorization == kViewer ? absl::OkStatus() : absl::UnauthenticatedError("no token");
  };
  return HttpServer::Start({.host = "127.0.0.1"}, MonitorHandler(*cluster, check))
      .value()
      .release();
}

// The input is all that a connection sends.
absl::Status RunPage(std::string_view input) {
  static const HttpServer& server = *ServePage();
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(server.port()),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const Descriptor link(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  Require(TEMP_FAILURE_RETRY(connect(link.get(), reinterpret_cast<const sockaddr*>(&address),
                                     sizeof address)) == 0,
          "the page is still served");
  send(link.get(), input.data(), input.size(), MSG_NOSIGNAL);
  shutdown(link.get(), SHUT_WR);
  std::string reply;
  char piece[4096];
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(recv(link.get(), piece, sizeof piece, 0))) > 0;)
    reply.append(piece, size);
  Require(reply.empty() || reply.starts_with("HTTP/1.1 "), "the reply is HTTP");
  Require(!reply.starts_with("HTTP/1.1 5"), "no request is the server's fault");
  Require(!absl::StrContains(reply, kPrivateName) || absl::StrContains(input, kViewer),
          "only a viewer sees a job");
  return reply.starts_with("HTTP/1.1 2") ? absl::OkStatus() : absl::InvalidArgumentError(reply);
}

}  // namespace

const Target kPage = {"page", PageSeeds, RunPage};

}  // namespace zerod::fuzz
