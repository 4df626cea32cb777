# llvm-symbolizer, for the reports of the sanitizers and the fuzzers. In build/symbolizer-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llvm-tools=22.1
