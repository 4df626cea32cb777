// The variables by which a worker tells a rank who it is, besides those of rpc/endpoint.h.

#ifndef ZEROD_RPC_RANK_ENVIRONMENT_H_
#define ZEROD_RPC_RANK_ENVIRONMENT_H_

namespace zerod {

inline constexpr char kJobVariable[] = "ZEROD_JOB";
inline constexpr char kGenerationVariable[] = "ZEROD_GENERATION";
inline constexpr char kRankVariable[] = "ZEROD_RANK";

// A rank's exit status if its worker cannot serve the job. The last line of its log says why.
inline constexpr int kExitDeclined = 77;

}  // namespace zerod

#endif  // ZEROD_RPC_RANK_ENVIRONMENT_H_
