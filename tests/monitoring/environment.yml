# What reads zerod's monitoring. `tests/run monitoring` installs it in build/monitoring-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytest
  - tensorboard=2.20
  - setuptools<81  # TensorBoard imports its pkg_resources.
  - prometheus=2.34
  - firefox=157
  - geckodriver=0.37
  - gtk3  # Firefox loads these two, headless too.
  - alsa-lib
