# A real MLflow server. `tests/run trackers` installs it in build/mlflow-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - mlflow==3.19.0
