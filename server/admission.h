// Whether a caller may make a call.

#ifndef ZEROD_SERVER_ADMISSION_H_
#define ZEROD_SERVER_ADMISSION_H_

#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/tokens.h"
#include "server/cluster.h"
#include "server/users.h"

namespace zerod {

// By default, somebody who may do anything.
struct Visit {
  Principal caller;
  Need need = Need::kViewer;
  // For a stream: who the caller is now, since the files of tokens may change.
  std::function<Principal()> caller_now;
};

// Whether the caller of an open stream still has the role for it.
inline absl::Status CheckStillAllowed(Cluster& cluster, const Visit& visit) {
  ZEROD_ASSIGN_OR_RETURN(
      const Principal caller,
      cluster.users().Identify(visit.caller_now ? visit.caller_now() : visit.caller));
  return CheckRole(caller.role, visit.need);
}

// If the call is allowed, the caller becomes the cluster's caller().
template <typename Request>
absl::Status Admit(Cluster& cluster, const Visit& visit, const Request& request) {
  ZEROD_ASSIGN_OR_RETURN(Principal caller, cluster.users().Identify(visit.caller));
  ZEROD_RETURN_IF_ERROR(CheckRole(caller.role, visit.need));
  bool allowed =
      caller.role != Role::kChild && (visit.need != Need::kOwner || IsAdministrator(caller));
  if constexpr (requires { request.rank().job_id(); }) {
    allowed = allowed || caller.scope == RankScope(request.rank());
  } else if constexpr (requires { request.task_id(); }) {
    allowed = allowed || cluster.tasks().IsInScope(request.task_id(), caller.scope);
  } else if constexpr (requires { request.job_id(); }) {
    if (!allowed) {
      ZEROD_ASSIGN_OR_RETURN(const JobEntry* const job,
                             cluster.jobs().Find(request.job_id(), caller));
      allowed = job->owner() == caller.name;
      if (!allowed) {
        return absl::PermissionDeniedError(absl::StrCat("job ", job->id(), " ",
                                                        Ownership(job->owner()),
                                                        ", and the token is ", caller.name, "'s"));
      }
    }
  }
  if (!allowed)
    return absl::PermissionDeniedError(absl::StrCat("the token is only for ", caller.scope));
  cluster.set_caller(std::move(caller));
  return absl::OkStatus();
}

}  // namespace zerod

#endif  // ZEROD_SERVER_ADMISSION_H_
