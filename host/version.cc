#include "host/version.h"

#include <cstdio>

#include "core/version.h"

namespace zerod {

std::string VersionLine(std::string_view program) { return std::string(program) + " " + kVersion; }

bool PrintVersionIfAsked(std::string_view program, int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) != "--version") return false;
  std::puts(VersionLine(program).c_str());
  return true;
}

}  // namespace zerod
