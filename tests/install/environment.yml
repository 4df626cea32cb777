# What checks an installed zerod. `tests/run install` installs it in build/install-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - fish=4.6
  - zsh=5.9
