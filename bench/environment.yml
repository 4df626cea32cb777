# The peers, for benchmarks and cross-checks. Installed on demand in build/python-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - transformers=5.17
  - cxx-compiler=2.0.0
  - ninja=1.13
  - fio
  - libaio  # For DeepSpeed's NVMe offload.
  - pytest
  - pyarrow
  - tensorboard
  - pip
  - pip:
      - deepspeed==0.20.4
      - peft
      - trl==1.21.0
