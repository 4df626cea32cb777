#include "server/users.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/tokens.h"
#include "server/jobs/job_table.h"
#include "server/jobs/limits.h"

namespace zerod {
namespace {

std::string_view NameOf(Role role) {
  switch (role) {
    case Role::kViewer:
      return "viewer";
    case Role::kOperator:
      return "operator";
    case Role::kAdministrator:
      return "administrator";
    case Role::kWorker:
      return "worker";
    default:
      return "of a rank or a task";
  }
}

Role RoleOf(v1::UserRole role) {
  if (role == v1::USER_ROLE_VIEWER) return Role::kViewer;
  if (role == v1::USER_ROLE_OPERATOR) return Role::kOperator;
  return role == v1::USER_ROLE_ADMINISTRATOR ? Role::kAdministrator : Role::kStranger;
}

absl::Status CheckUserName(const std::string& name) {
  constexpr size_t kLongest = 64;
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._@-", c);
  };
  if (name.empty() || name.size() > kLongest || !std::ranges::all_of(name, is_allowed)) {
    return absl::InvalidArgumentError(absl::StrCat("a user's name has 1 to ", kLongest,
                                                   " ASCII letters, digits, and any of ._@-"));
  }
  // The tokens in the coordinator's files go by these.
  if (name != "viewer" && name != "operator" && name != "worker") return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("'", name, "' is the name of a role"));
}

}  // namespace

absl::Status CheckRole(Role role, Need need) {
  const auto refuse = [role](std::string_view needed) {
    return absl::PermissionDeniedError(absl::StrCat("this needs the role ", needed,
                                                    ", and the token has the role ", NameOf(role)));
  };
  if (role == Role::kAll) return absl::OkStatus();
  if (need == Need::kWorker || need == Need::kChild) {
    const bool allowed = role == Role::kWorker || (role == Role::kChild && need == Need::kChild);
    return allowed ? absl::OkStatus() : refuse("worker");
  }
  const Role least = need == Need::kViewer          ? Role::kViewer
                     : need == Need::kAdministrator ? Role::kAdministrator
                                                    : Role::kOperator;
  return role >= least && role <= Role::kAdministrator ? absl::OkStatus() : refuse(NameOf(least));
}

absl::Status Users::Restore() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::User> users, commits_.store().ReadUsers());
  for (const v1::User& user : users) {
    by_name_[user.name()] = user;
    names_[user.token_hash()] = user.name();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Users::Add(const std::string& name, v1::UserRole role) {
  ZEROD_RETURN_IF_ERROR(CheckUserName(name));
  if (RoleOf(role) == Role::kStranger)
    return absl::InvalidArgumentError("role is missing or unknown");
  if (by_name_.contains(name)) {
    return absl::AlreadyExistsError(absl::StrCat(
        "there is a user ", name, " already. For a new token or role, remove the user first"));
  }
  if (by_name_.size() >= kMaxUsers)
    return absl::ResourceExhaustedError(
        absl::StrCat("there are ", kMaxUsers, " users, which is the limit"));
  ZEROD_ASSIGN_OR_RETURN(std::string token, RandomToken());
  v1::User& user = by_name_[name];
  user.set_name(name);
  user.set_role(role);
  user.set_time(WallTime());
  user.set_token_hash(HashOfToken(token));
  names_[user.token_hash()] = name;
  commits_.Add(user);
  return token;
}

absl::Status Users::Remove(const std::string& name) {
  const auto user = by_name_.extract(name);
  if (user.empty()) return absl::NotFoundError(absl::StrCat("there is no user '", name, "'"));
  names_.erase(user.mapped().token_hash());
  commits_.Add(RemovedUser{name});
  return absl::OkStatus();
}

v1::ListUsersResponse Users::List() const {
  v1::ListUsersResponse response;
  for (const auto& [name, user] : by_name_) (*response.add_users() = user).clear_token_hash();
  return response;
}

absl::StatusOr<Principal> Users::Identify(const Principal& caller) const {
  if (caller.role != Role::kStranger) return caller;
  if (const auto found = names_.find(caller.token_hash); found != names_.end())
    return Principal{.role = RoleOf(by_name_.at(found->second).role()), .name = found->second};
  return absl::UnauthenticatedError(absl::StrCat("the token is wrong or missing: set ",
                                                 kTokenVariable, " or ", kCredentialsVariable,
                                                 " to the coordinator's"));
}

}  // namespace zerod
