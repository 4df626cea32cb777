# Everything needed to build and run zerod. `./zerod` installs it in build/env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22.1.0  # As clang-tidy in tests/environment.yml, which reads its precompiled headers.
  - cxx-compiler=2.0.0  # Its C++ library, and the compiler that nvcc calls.
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mold=2.40
  - libtorch=2.10.0=cpu_mkl*
  - libgrpc=1.78.1  # The newest that Arrow is built with, for this Protobuf.
  - libprotobuf=6.33.5
  - libabseil=20260107
  - rocksdb=11.8.1
  - zlib=1.3
  - zstd=1.5.7
  - libarrow=24.0.0=*cpu
  - libparquet=24.0.0
  - cpp-httplib=0.43
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - cli11=2.7.2
  - xxhash=0.8.3
  - pcre2=10.47
  - libutf8proc=2.11.3
  - libcurl=8
  - openssl=3
  - gtest=1.18.0
