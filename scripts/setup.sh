# shellcheck shell=bash
# Sourced by ./zerod, tests/run and bench/run: creates environments and builds.
# Progress goes to standard error, so standard output stays the program's own.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
ENV_DIR=$ROOT/build/env
BUILD_DIR=$ROOT/build/cpu

say() { printf 'zerod: %s\n' "$*" >&2; }
die() {
  say "$*"
  exit 1
}

# Runs a command while no other set-up runs in this checkout.
locked() {
  mkdir -p "$ROOT/build"
  (
    flock -n 9 || { say "waiting for another set-up in this checkout" && flock 9; }
    "$@" 9>&-
  ) 9>"$ROOT/build/lock"
}

# Prints the path of a conda-compatible installer, downloading micromamba if there is none.
find_installer() {
  local name
  for name in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" "$ROOT/build/micromamba"; do
    [[ -n $name ]] && command -v "$name" && return
  done
  "$ROOT/scripts/get-micromamba" "$ROOT/build/micromamba" >&2 || return 1
  echo "$ROOT/build/micromamba"
}

# An environment is current if it was made from this file, in this place: it cannot be moved.
env_stamp() { cat "$1" && echo "$2"; }
env_is_current() { [[ -f $2/.zerod-stamp && $(<"$2/.zerod-stamp") == "$(env_stamp "$1" "$2")" ]]; }

create_env() {
  local file=$1 dir=$2 installer
  env_is_current "$file" "$dir" && return
  installer=$(find_installer) || exit 1
  say "installing ${file#"$ROOT"/} in ${dir#"$ROOT"/} with ${installer##*/}"
  rm -rf "$dir"
  [[ $dir != "$ENV_DIR" ]] || rm -rf "$BUILD_DIR"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$installer" env create --prefix "$dir" --file "$file" >&2 </dev/null ||
    die "could not install ${file#"$ROOT"/}: see the messages above, then run the command again"
  env_stamp "$file" "$dir" >"$dir/.zerod-stamp"
}

# ensure_env FILE DIR
ensure_env() { env_is_current "$1" "$2" || locked create_env "$1" "$2"; }

# Runs a command with the environment's tools, and with none of the caller's compiler flags.
with_toolchain() {
  env -u CFLAGS -u CXXFLAGS -u CPPFLAGS -u LDFLAGS -u LD_LIBRARY_PATH PATH="$ENV_DIR/bin:$PATH" \
    CCACHE_BASEDIR="$ROOT" CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1 \
    CCACHE_COMPILERCHECK='%compiler% --version' \
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "$@"
}

# One compiler for each core, and for each 2 GiB of memory.
build_jobs() {
  local cores by_memory
  cores=$(nproc)
  by_memory=$(awk '/^MemAvailable:/ { print int($2 / 2097152) }' /proc/meminfo)
  echo $((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))
}

build_targets() {
  if [[ ! -f $BUILD_DIR/build.ninja ]]; then
    say "configuring"
    with_toolchain cmake -S "$ROOT" -B "$BUILD_DIR" -G Ninja --log-level=WARNING \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" \
      -DCMAKE_PREFIX_PATH="$ENV_DIR" -DCMAKE_C_COMPILER="$ENV_DIR/bin/gcc" \
      -DCMAKE_CXX_COMPILER="$ENV_DIR/bin/g++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
      -DCMAKE_LINKER_TYPE=MOLD >&2 ||
      die "CMake failed: see the messages above"
  fi
  say "building"
  with_toolchain ninja -C "$BUILD_DIR" -j "$(build_jobs)" "$@" >&2 ||
    die "the build failed: see the messages above"
}

# ensure_built TARGET...
ensure_built() {
  ensure_env "$ROOT/environment.yml" "$ENV_DIR" || return
  [[ $("$ENV_DIR/bin/ninja" -C "$BUILD_DIR" -n "$@" 2>/dev/null) == *"no work to do"* ]] ||
    locked build_targets "$@"
}
