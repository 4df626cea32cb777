# What the kit's build adds to environment.yml. The kit runs only beside this version of PyTorch.
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - patchelf
  - xz
  - python=3.12
  - pip
  - pip:
      - numpy
      - torch==2.11.0
