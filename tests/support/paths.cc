#include "tests/support/paths.h"

namespace zerod {

std::string SourcePath(std::string_view from_root) {
  return ZEROD_SOURCE_DIR "/" + std::string(from_root);
}

std::string BuiltProgram(std::string_view name) { return ZEROD_BIN_DIR "/" + std::string(name); }

}  // namespace zerod
