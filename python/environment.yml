# The Python in which `./zerod run` runs a script. It is installed on demand, in build/, with the
# PyTorch whose LibTorch the build uses.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numpy
  - pip
  - pip:
      - accelerate==1.16.0
      - bitsandbytes==0.51.0
      - lightning==2.6.6
      - mlflow-skinny==3.19.0
      - peft==0.22.0
      - pytest==9.1.1
      - transformers==5.27.1
      - trl==1.21.0
      - wandb==0.32.0
