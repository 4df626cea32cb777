// The calls that only administrators may make.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/job_status.h"
#include "server/handlers.h"

namespace zerod::handlers {

absl::StatusOr<v1::DrainWorkerResponse> DrainWorker(Cluster& cluster,
                                                    const v1::DrainWorkerRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(WorkerSession* const session, cluster.pool().Find(request.name()));
  const std::string& user = cluster.caller().name;
  cluster.Log(user, "drains " + request.name());
  if (const auto member = cluster.pool().MemberOf(*session); member && !user.empty())
    cluster.CommitFor(user, *member->job, {member->job->machine.status()},
                      "Drained " + request.name());
  cluster.RetireWorker(*session);
  return v1::DrainWorkerResponse();
}

absl::StatusOr<v1::AddUserResponse> AddUser(Cluster& cluster, const v1::AddUserRequest& request) {
  v1::AddUserResponse response;
  ZEROD_ASSIGN_OR_RETURN(*response.mutable_token(),
                         cluster.users().Add(request.name(), request.role()));
  cluster.Log(cluster.caller().name,
              absl::StrCat("added the ", RoleWord(request.role()), " ", request.name()));
  return response;
}

absl::StatusOr<v1::RemoveUserResponse> RemoveUser(Cluster& cluster,
                                                  const v1::RemoveUserRequest& request) {
  ZEROD_RETURN_IF_ERROR(cluster.users().Remove(request.name()));
  cluster.Log(cluster.caller().name, "removed the user " + request.name());
  return v1::RemoveUserResponse();
}

absl::StatusOr<v1::ListUsersResponse> ListUsers(Cluster& cluster,
                                                const v1::ListUsersRequest& /*request*/) {
  return cluster.users().List();
}

absl::StatusOr<Stream<v1::BackUpResponse>> BackUp(Cluster& cluster,
                                                  const v1::BackUpRequest& /*request*/) {
  constexpr size_t kBytesAtATime = 256 << 10;  // Steps wait while they are read.
  cluster.Log(cluster.caller().name, "takes a backup");
  const auto next = [snapshot = cluster.history().store().TakeSnapshot()](
                        const Reply<v1::BackUpResponse>& reply) {
    absl::StatusOr<std::vector<v1::StoredValue>> values = snapshot(kBytesAtATime);
    if (!values.ok() || values->empty())
      return reply(values.ok() ? EndOfStream() : values.status());
    v1::BackUpResponse response;
    response.set_format(JobStore::kFormat);
    for (v1::StoredValue& value : *values) *response.add_values() = std::move(value);
    reply(std::move(response));
  };
  return Stream<v1::BackUpResponse>{next, [] {}};
}

}  // namespace zerod::handlers
