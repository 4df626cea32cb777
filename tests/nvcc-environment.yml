# Enough to compile the .cu files. `tests/run` installs it in build/nvcc-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cuobjdump
  - cuda-cudart-dev
