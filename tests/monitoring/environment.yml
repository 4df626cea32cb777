# What reads zerod's monitoring. `tests/run monitoring` installs it in build/monitoring-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytest
  - tensorboard
  - prometheus
  - firefox
  - geckodriver
  - gtk3  # Firefox loads these two, headless too.
  - alsa-lib
