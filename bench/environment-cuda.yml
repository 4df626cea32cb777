# The peer on GPUs, where python3 has no PyTorch. Installed on demand in build/cuda-python-env.
# The wheel is for CUDA 13.0, and brings Triton, which needs a compiler.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cxx-compiler=2.0.0
  - pip
  - pip:
      - torch==2.11.0
