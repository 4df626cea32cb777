// The tokens that a worker gives to the processes that it starts. Whoever has the worker's token
// can check one, so nothing is stored.

#ifndef ZEROD_RPC_TOKENS_H_
#define ZEROD_RPC_TOKENS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "zerod/v1/worker.pb.h"

namespace zerod {

// What a token is good for: the calls of a generation's ranks, or those about one task.
std::string RankScope(std::string_view job_id, int64_t generation);
inline std::string RankScope(const v1::RankId& id) {
  return RankScope(id.job_id(), id.generation());
}
std::string TaskScope(uint64_t task_id);
// Whether it is of one of those two kinds. What is derived for another purpose is no token.
bool IsChildScope(std::string_view scope);

// With SHA-256, in 32 bytes.
std::string Hmac(std::string_view key, std::string_view text);
// The scope and its HMAC. It reveals nothing of `token`.
std::string DeriveToken(std::string_view token, std::string_view scope);
// What `token` claims to be good for. Empty if it does not look derived.
std::string_view ScopeOf(std::string_view token);

// SHA-256. A token is random, so it needs no salt.
std::string HashOfToken(std::string_view token);
// Takes the same time wherever the first difference is.
bool SecretsEqual(std::string_view a, std::string_view b);

}  // namespace zerod

#endif  // ZEROD_RPC_TOKENS_H_
