# shellcheck shell=bash
# Sourced by ./zerod, tests/run and bench/run: creates environments and builds.
# Progress goes to standard error, so standard output stays the program's own.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
# CUDA 13 needs this driver, and the kernels this compute capability.
LEAST_DRIVER=580
LEAST_CAPABILITY=8

say() { printf 'zerod: %s\n' "$*" >&2; }
die() {
  say "$*"
  exit 1
}

# Prints environment.yml, with the packages of the given file in place of those of the same name.
extended_environment() {
  awk -F '[ =]+' 'NR == FNR { if ($2 == "-") { own[$3]; lines = lines $0 "\n" }; next }
    !/^#/ && !($3 in own); END { printf "%s", lines }' "$1" "$ROOT/environment.yml"
}
cuda_environment() { extended_environment "$ROOT/environment-cuda.yml"; }

# use_device cpu|cuda: sets DEVICE, ENV_FILE, ENV_DIR, RUN_ENV_DIR and BUILD_DIR for all that follows.
use_device() {
  DEVICE=${1%%:*}
  BUILD_DIR=$ROOT/build/$DEVICE RUN_ENV_DIR=$ROOT/build/run-$DEVICE-env
  case $DEVICE in
    cpu) ENV_FILE=$ROOT/environment.yml ENV_DIR=$ROOT/build/env ;;
    cuda)
      ENV_FILE=$ROOT/build/cuda-environment.yml ENV_DIR=$ROOT/build/cuda-env
      [[ -f $ENV_FILE && $(<"$ENV_FILE") == "$(cuda_environment)" ]] && return
      mkdir -p "$ROOT/build" && cuda_environment >"$ENV_FILE.$$" && mv "$ENV_FILE.$$" "$ENV_FILE"
      ;;
    *) die "ZEROD_DEVICE is '$1', but must be auto, cpu or cuda" ;;
  esac
}

# Prints cuda if this machine has an NVIDIA driver and a GPU that will do. Otherwise it prints cpu,
# and says why if there is a driver.
detect_device() {
  local gpus why
  command -v nvidia-smi >/dev/null || { echo cpu && return; }
  if ! gpus=$(timeout 60 nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1) ||
    [[ ! $gpus =~ ^([0-9]+)[0-9.]* ]]; then
    why="nvidia-smi finds no GPU (${gpus%%$'\n'*})"
  elif ((BASH_REMATCH[1] < LEAST_DRIVER)); then
    why="the NVIDIA driver is too old: it is ${BASH_REMATCH[0]}, and CUDA 13 needs $LEAST_DRIVER or later"
  else
    gpus=$(timeout 60 nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -n | tail -n 1)
    [[ $gpus =~ ^([0-9]+) ]] && ((BASH_REMATCH[1] >= LEAST_CAPABILITY)) && echo cuda && return
    why="the GPU is too old: its compute capability is $gpus, and zerod needs $LEAST_CAPABILITY.0"
  fi
  say "$why. Using the build for CPUs; ZEROD_DEVICE=cpu chooses that without this message."
  echo cpu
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
  # A machine that only builds has no driver to say which CUDA it serves.
  CONDA_OVERRIDE_CUDA=$(sed -n 's/^ *- cuda-version=//p' "$file") \
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$installer" env create --prefix "$dir" --file "$file" >&2 </dev/null ||
    die "could not install ${file#"$ROOT"/}: see the messages above, then run the command again"
  env_stamp "$file" "$dir" >"$dir/.zerod-stamp"
}

# ensure_env FILE DIR
ensure_env() { env_is_current "$1" "$2" || locked create_env "$1" "$2"; }

# Runs a command with the environment's tools, and with none of the caller's compiler flags. ccache
# does not see into a precompiled header, so it shares objects only between equal environments.
with_toolchain() {
  env -u CFLAGS -u CXXFLAGS -u CPPFLAGS -u LDFLAGS -u LD_LIBRARY_PATH PATH="$ENV_DIR/bin:$PATH" \
    CCACHE_BASEDIR="$ROOT" CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1 CCACHE_PCH_EXTSUM=1 \
    CCACHE_NAMESPACE="$(cd "$ENV_DIR/conda-meta" && echo *.json | cksum)" \
    CCACHE_COMPILERCHECK=content \
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "$@"
}

# One compiler for each core, and for each 2 GiB of memory.
build_jobs() {
  local cores by_memory
  cores=$(nproc)
  by_memory=$(awk '/^MemAvailable:/ { print int($2 / 2097152) }' /proc/meminfo)
  echo $((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))
}

# use_nvcc DIR: adds to CMAKE_OPTIONS what compiles the .cu files with that environment's nvcc.
use_nvcc() {
  CMAKE_OPTIONS+=("-DCMAKE_CUDA_COMPILER=$1/bin/nvcc" "-DCMAKE_CUDA_HOST_COMPILER=$ENV_DIR/bin/g++"
    "-DCUDAToolkit_ROOT=$1/targets/$(uname -m | sed s/aarch64/sbsa/)-linux"
    -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
}

# More for CMake, when it first configures BUILD_DIR.
CMAKE_OPTIONS=()

build_targets() {
  if [[ $DEVICE == cuda ]]; then
    use_nvcc "$ENV_DIR"
    CMAKE_OPTIONS+=(-DZEROD_DEVICE=cuda)
  fi
  if [[ ! -f $BUILD_DIR/build.ninja ]]; then
    say "configuring"
    with_toolchain cmake -S "$ROOT" -B "$BUILD_DIR" -G Ninja --log-level=WARNING \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" \
      -DCMAKE_PREFIX_PATH="$ENV_DIR" -DCMAKE_C_COMPILER="$ENV_DIR/bin/clang" \
      -DCMAKE_CXX_COMPILER="$ENV_DIR/bin/clang++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
      -DCMAKE_LINKER_TYPE=MOLD "${CMAKE_OPTIONS[@]}" >&2 ||
      die "CMake failed: see the messages above"
  fi
  say "building"
  with_toolchain ninja -C "$BUILD_DIR" -j "$(build_jobs)" "$@" >&2 ||
    die "the build failed: see the messages above"
}

# ensure_built TARGET...
ensure_built() {
  ensure_env "$ENV_FILE" "$ENV_DIR" || return
  [[ $("$ENV_DIR/bin/ninja" -C "$BUILD_DIR" -n "$@" 2>/dev/null) == *"no work to do"* ]] ||
    locked build_targets "$@"
}

# Sets ZEROD_PYTHON to a Python that has the package zerod, from this checkout.
ensure_python() {
  local file=$ROOT/build/run-$DEVICE-environment.yml dir=$RUN_ENV_DIR wanted packages
  # Its PyTorch must be over the same LibTorch as the build's.
  wanted=$(sed -n 's/^ *- libtorch=/  - pytorch=/p; /^ *- cuda-version=/p' "$ENV_FILE" |
    sed '/^dependencies:/r /dev/stdin' "$ROOT/python/environment.yml")
  mkdir -p "$ROOT/build"
  [[ -f $file && $(<"$file") == "$wanted" ]] || echo "$wanted" >"$file"
  ensure_env "$file" "$dir"
  ensure_built programs
  export ZEROD_PYTHON=$dir/bin/python
  grep -q "^ZEROD_PYTHON:FILEPATH=$ZEROD_PYTHON$" "$BUILD_DIR/CMakeCache.txt" ||
    locked with_toolchain cmake "$BUILD_DIR" --log-level=WARNING "-DZEROD_PYTHON=$ZEROD_PYTHON" >&2 ||
    die "CMake failed: see the messages above"
  ensure_built zerod_python
  packages=$(echo "$dir"/lib/python3.??/site-packages)
  [[ -f $packages/zerod.pth ]] || printf '%s\n' "$ROOT/python" "$BUILD_DIR/python" >"$packages/zerod.pth"
}

# Only ./zerod looks for a GPU by itself.
if [[ ${ZEROD_DEVICE:-auto} == auto ]]; then use_device cpu; else use_device "$ZEROD_DEVICE"; fi
