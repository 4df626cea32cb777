#include "core/replica_plan.h"

#include <map>
#include <string_view>

namespace zerod {

std::vector<int> ChoosePartners(std::span<const std::string> hosts) {
  std::map<std::string_view, std::vector<int>> by_host;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) by_host[hosts[rank]].push_back(rank);
  std::vector<int> partners(hosts.size());
  for (auto own = by_host.begin(); own != by_host.end(); ++own) {
    const auto next = std::next(own) == by_host.end() ? by_host.begin() : std::next(own);
    const size_t shift = next == own ? 1 : 0;
    for (size_t i = 0; i < own->second.size(); ++i)
      partners[own->second[i]] = next->second[(i + shift) % next->second.size()];
  }
  return partners;
}

int64_t ReplicaBytesOn(const std::string& host, std::span<const std::string> hosts,
                       std::span<const int64_t> shard_bytes) {
  const std::vector<int> partners = ChoosePartners(hosts);
  int64_t bytes = 0;
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    if (hosts[rank] == host || hosts[partners[rank]] == host) bytes += 2 * shard_bytes[rank];
  }
  return bytes;
}

}  // namespace zerod
