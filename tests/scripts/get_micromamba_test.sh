#!/usr/bin/env bash
# scripts/get-micromamba against a release folder on disk. Usage: get_micromamba_test.sh CASE
set -euo pipefail

script=$(dirname "$(readlink -f "$0")")/../../scripts/get-micromamba
# wget cannot read a file:// address.
command -v curl >/dev/null || exit 77
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
printf '#!/bin/sh\necho stand-in\n' | tee "$work/release/micromamba-linux-"{64,aarch64} >/dev/null
checksum=$(sha256sum "$work/release/micromamba-linux-64" | cut -d' ' -f1)
export ZEROD_MICROMAMBA_URL=file://$work/release
unset ZEROD_MICROMAMBA_SHA256
dest="$work/new folder/micromamba"

fails_saying() {
  if "$script" "$dest" 2>"$work/log"; then exit 1; fi
  grep "$1" "$work/log"
  [[ -z $(ls -A "$work/new folder") ]]
}

case $1 in
  InstallsAFileWithTheRightChecksum)
    ZEROD_MICROMAMBA_SHA256=$checksum "$script" "$dest"
    [[ $("$dest") == stand-in && $(ls -A "$work/new folder") == micromamba ]]
    ;;
  LeavesNothingOfAFileThatIsNotThePinnedOne) fails_saying "has the SHA-256 $checksum, not" ;;
  LeavesNothingOfAFailedDownload)
    rm "$work/release/"*
    fails_saying "could not download"
    ;;
  *) exit 1 ;;
esac
