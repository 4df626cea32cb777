# shellcheck shell=bash
# Sourced by bench/run.

# A machine that has this may have no way to install anything else.
has_wheel_and_nvcc() {
  command -v nvcc >/dev/null && python3 -c 'import sys, torch
sys.exit(not (torch.__version__ >= "2.10" and torch.version.cuda))' 2>/dev/null
}

# run_throughput ARG...
run_throughput() {
  local python=${PYTHON:-} file=environment-cuda.yml dir=$ROOT/build/cuda-python-env
  [[ -n $python ]] || ! has_wheel_and_nvcc || python=python3
  if [[ -n $python ]]; then
    say "using the PyTorch of $python, and the wheel-only build"
    # shellcheck source=scripts/wheel.sh
    source "$ROOT/scripts/wheel.sh"
    ensure_wheel_built "$python" engine_bench
  else
    if [[ " $* " =~ \ --device[\ =]cpu\  ]]; then
      file=environment.yml dir=$ROOT/build/python-env
    else
      [[ $(detect_device) == cuda ]] || die "--device cuda needs an NVIDIA GPU, and none will do"
      use_device cuda
    fi
    ensure_env "$ROOT/bench/$file" "$dir"
    ensure_built engine_bench
    PATH=$dir/bin:$PATH python=$dir/bin/python
  fi
  ENGINE_BENCH=$BUILD_DIR/bin/engine_bench TORCHINDUCTOR_CACHE_DIR=$ROOT/build/inductor \
    exec "$python" "$ROOT/bench/throughput.py" "$@"
}
