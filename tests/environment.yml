# The linters. `tests/run` installs them in build/lint-env.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0  # As Clang in environment.yml.
  - buf=1.66
  - ruff=0.16
  - mypy=2.3
  - shellcheck=0.11
