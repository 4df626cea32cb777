# shellcheck shell=bash
# Sourced after setup.sh: the build from a PyTorch wheel, with the machine's own C++ compiler,
# CMake, Ninja and nvcc, and with neither gRPC nor RocksDB.

WHEEL_DEPS=$ROOT/build/wheel-deps.tar.gz
WHEEL_ENV_FILE=$ROOT/scripts/wheel-environment.yml

# The archive has the file that it was made from.
wheel_deps_are_current() {
  tar -xzOf "$WHEEL_DEPS" --occurrence wheel-environment.yml 2>/dev/null | cmp -s - "$WHEEL_ENV_FILE"
}

pack_wheel_deps() {
  local env=$ROOT/build/wheel-env
  wheel_deps_are_current && return
  say "packing ${WHEEL_DEPS#"$ROOT"/}. Without a network, bring that file from another machine"
  ensure_env "$WHEEL_ENV_FILE" "$env" || exit 1
  # OpenMP is the wheel's own.
  tar -czf "$WHEEL_DEPS.$$" --exclude='libgomp*' -C "$ROOT/scripts" wheel-environment.yml \
    -C "$env" include lib share || die "cannot write $WHEEL_DEPS"
  mv "$WHEEL_DEPS.$$" "$WHEEL_DEPS"
}

# Prints the folder of PyTorch's package and then its CUDA version, if it has one, without the
# seconds that importing it takes.
find_wheel() {
  "$1" - <<'PYTHON'
import importlib.util, runpy, sys
spec = importlib.util.find_spec("torch") or sys.exit(1)
folder = spec.submodule_search_locations[0]
print(folder, runpy.run_path(folder + "/version.py")["cuda"] or "", sep="\n")
PYTHON
}

configure_wheel_build() {
  local torch=$1 cuda=$2 deps=$BUILD_DIR/deps nvcc options=() folder prefixes rpath
  rm -rf "$BUILD_DIR"
  mkdir -p "$deps" && tar -xzf "$WHEEL_DEPS" -C "$deps" || exit 1
  prefixes="$deps;$torch" rpath=$deps/lib
  [[ ! -f $torch/lib/libgomp.so.1 ]] || options+=("-DOpenMP_gomp_LIBRARY=$torch/lib/libgomp.so.1")
  if [[ -n $cuda ]]; then
    nvcc=$(command -v "${CUDACXX:-nvcc}" /usr/local/cuda/bin/nvcc | head -n 1) || true
    [[ -n $nvcc ]] || die "this PyTorch is for CUDA $cuda, and there is no nvcc: set CUDACXX"
    [[ $("$nvcc" --version) == *"release ${cuda%%.*}."* ]] ||
      die "this PyTorch is for CUDA $cuda, and $nvcc is not: set CUDACXX to one that is"
    options+=(-DZEROD_DEVICE=cuda "-DCMAKE_CUDA_COMPILER=$nvcc")
    # NVRTC loads its builtins by name, which only Python has loaded beforehand.
    for folder in "$torch"/../nvidia/*/; do
      prefixes+=";$(realpath "$folder")" rpath+=":$(realpath "$folder")/lib"
    done
  fi
  # The libraries in $deps need the C++ library that is beside them, which may be newer than the
  # compiler's. Another compiler has other warnings, so none is an error.
  cmake -S "$ROOT" -B "$BUILD_DIR" -G Ninja --log-level=WARNING -DZEROD_WERROR=OFF \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DZEROD_ENGINE_ONLY=ON \
    "-DCMAKE_PREFIX_PATH=$prefixes" \
    "-DCMAKE_EXE_LINKER_FLAGS=-L$deps/lib -Wl,-rpath,$rpath,--disable-new-dtags" \
    "${options[@]}" >&2 || die "CMake failed: see the messages above"
}

build_from_wheel() {
  local wheel=$1 stamp torch cuda
  shift
  stamp=$(echo "$ROOT" "$wheel" "${CXX:-}" "${CUDACXX:-}" "${CUDAARCHS:-}" && cat "$WHEEL_ENV_FILE")
  if [[ ! -f $BUILD_DIR/.zerod-stamp || $(<"$BUILD_DIR/.zerod-stamp") != "$stamp" ]]; then
    { read -r torch && read -r cuda; } <<<"$wheel" || true
    say "configuring, with the LibTorch in $torch"
    configure_wheel_build "$torch" "${cuda:-}"
    echo "$stamp" >"$BUILD_DIR/.zerod-stamp"
  fi
  ninja -C "$BUILD_DIR" -j "$(build_jobs)" "$@" >&2 || die "the build failed: see the messages above"
}

# ensure_wheel_built PYTHON TARGET...: builds against that Python's PyTorch, and sets BUILD_DIR.
ensure_wheel_built() {
  local wheel tool
  BUILD_DIR=$ROOT/build/wheel
  wheel=$(find_wheel "$1") || die "$1 has no PyTorch: install torch 2.10 or later, or name another Python"
  for tool in cmake ninja; do
    command -v "$tool" >/dev/null || die "there is no $tool: pip install cmake ninja"
  done
  pack_wheel_deps
  locked build_from_wheel "$wheel" "${@:2}"
}
