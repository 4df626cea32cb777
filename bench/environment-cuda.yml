# The peer on GPUs, where python3 has no PyTorch. Installed on demand in build/cuda-python-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10.0=cuda130*
  - cuda-version=13.0
  - triton
  - cxx-compiler=2.0.0
