# What the CUDA build adds to environment.yml. A package that both name is taken from here.
dependencies:
  - libtorch=2.10.0=cuda130_mkl*
  - cuda-version=13.0
  - nccl=2.29
  - cuda-nvcc-impl
  - cuda-cuobjdump
  - cuda-cudart-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
