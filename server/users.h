// The users that administrators have added, and what each role may do.

#ifndef ZEROD_SERVER_USERS_H_
#define ZEROD_SERVER_USERS_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "rpc/access.h"
#include "server/commit_queue.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

// Who may make a call. An administrator may make the first four kinds.
enum class Need {
  kViewer,
  kOperator,
  kOwner,  // An operator, if the job is theirs.
  kAdministrator,
  kWorker,
  kChild,  // A worker, or the rank or task that the call is about.
};

// PermissionDenied unless the role may make some calls of that kind.
absl::Status CheckRole(Role role, Need need);

class Users {
 public:
  explicit Users(CommitQueue& commits) : commits_(commits) {}
  absl::Status Restore();

  // Returns the token.
  absl::StatusOr<std::string> Add(const std::string& name, v1::UserRole role);
  absl::Status Remove(const std::string& name);
  v1::ListUsersResponse List() const;

  // Turns a stranger into a user, or fails with Unauthenticated.
  absl::StatusOr<Principal> Identify(const Principal& caller) const;

 private:
  CommitQueue& commits_;
  std::map<std::string, v1::User> by_name_;
  std::map<std::string, std::string> names_;  // By the token's hash.
};

}  // namespace zerod

#endif  // ZEROD_SERVER_USERS_H_
