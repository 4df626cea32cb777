// Where this process runs: its environment variables, and the name of its machine.

#ifndef ZEROD_HOST_ENVIRONMENT_H_
#define ZEROD_HOST_ENVIRONMENT_H_

#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <optional>
#include <string>

namespace zerod {

// For the few variables that mean something by being set and empty.
inline std::optional<std::string> FindVariable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

// Empty if it is not set.
inline std::string Variable(const char* name) { return FindVariable(name).value_or(""); }

inline std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, sizeof name);  // It fails only for want of room.
  return name;
}

}  // namespace zerod

#endif  // ZEROD_HOST_ENVIRONMENT_H_
