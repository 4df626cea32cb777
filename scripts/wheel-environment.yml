# What the wheel-only build needs besides PyTorch and the machine's compilers. It is packed into
# build/wheel-deps.tar.gz, so that it can be carried to a machine that reaches no registry.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libabseil=20260107
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - pcre2=10.47
  - libiconv=1.18
  - xxhash=0.8.3
  - libuv=1.52
  - gtest=1.18.0
