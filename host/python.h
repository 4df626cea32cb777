// The Python that runs scripts, and rank programs that are written in it.

#ifndef ZEROD_HOST_PYTHON_H_
#define ZEROD_HOST_PYTHON_H_

#include <string>
#include <vector>

#include "host/environment.h"

namespace zerod {

// It must have the package zerod. The command that pip installs names its own.
inline constexpr char kPythonVariable[] = "ZEROD_PYTHON";

// A worker sets it for its children: to nothing unless it has --allow-python, and otherwise to the
// folders that Confine() must allow for it, each with a colon after it.
inline constexpr char kPythonPathsVariable[] = "ZEROD_PYTHON_PATHS";
inline constexpr char kPythonIsNotAllowed[] = "this worker was not started with --allow-python";

inline bool MayRunPython() { return FindVariable(kPythonPathsVariable) != ""; }

inline std::vector<std::string> PythonCommand(std::vector<std::string> args) {
  args.insert(args.begin(), {"/usr/bin/env", FindVariable(kPythonVariable).value_or("python3")});
  return args;
}

inline bool IsPythonProgram(const std::string& path) { return path.ends_with(".py"); }

inline std::vector<std::string> RankCommand(const std::string& program) {
  return IsPythonProgram(program) ? PythonCommand({program}) : std::vector{program};
}

}  // namespace zerod

#endif  // ZEROD_HOST_PYTHON_H_
