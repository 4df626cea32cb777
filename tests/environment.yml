# The linters. `tests/run` installs them in build/lint-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - libclang-cpp22.1=22.1.0  # As in environment.yml: only the same build reads a precompiled header.
  - buf=1.66
  - ruff=0.16
  - mypy=2.3
  - shellcheck=0.11
