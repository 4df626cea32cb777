# Clang, with libFuzzer and the sanitizers. `tests/run fuzz` installs it in build/fuzz-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1
  - compiler-rt=22.1
  - llvm-tools=22.1  # llvm-symbolizer
