# shellcheck shell=bash
# Sourced by deploy/install and deploy/package: zerod's own files, and the packages that they need.

# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"

# Prints the environment's packages that zerod needs to run, one NAME=VERSION[=BUILD] a line.
runtime_packages() {
  local tools='clangxx|cxx-compiler|cmake|ninja|ccache|mold|gtest|cuda-nvcc-impl|cuda-cuobjdump'
  local headers='cli11|cpp-httplib|nlohmann_json|[a-z-]+-dev'
  sed -nE '/^dependencies:/,$ s/^ +- ([^ ]+).*/\1/p' "$ENV_FILE" | grep -Ev "^($tools|$headers)(=|$)"
}

# stage DIR: builds, and lays zerod's own files out in DIR. The RPATHs are still the build's.
stage() {
  ensure_built installable
  "$ENV_DIR/bin/cmake" --install "$BUILD_DIR" --prefix "$1" >/dev/null ||
    die "could not copy the build to $1: see the messages above"
}
