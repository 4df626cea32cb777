# deploy/package builds zerod as `./zerod` does, so the package holds what the tests have run. It
# puts the result in ../files, and appends the requirements, which it takes from the environment file.
package:
  name: zerod
  version: ${{ env.get("ZEROD_VERSION") }}

source:
  path: ../files
  use_gitignore: false

build:
  string: ${{ env.get("ZEROD_BUILD") }}
  script: cp -a bin include lib share "$PREFIX"
  dynamic_linking:
    # The system's, and the OpenMP that LibTorch has chosen.
    missing_dso_allowlist: [ld-linux-*, libc.so.*, libm.so.*, lib/libomp.so]

tests:
  - script:
      - for program in "$PREFIX"/bin/zerod "$PREFIX"/bin/zerod-*; do "$program" --version; done

about:
  summary: Trains language models with ZeRO, on workers that may come and go
  license: Apache-2.0
  license_file: share/doc/zerod/LICENSE
