# What makes the conda package. `deploy/package` installs it in build/package-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build=0.63
  - patchelf=0.19
