#!/usr/bin/env bash
# cli_test.sh CASE BIN_DIR VERSION [PROGRAM...]
set -euo pipefail
bin=$2
version=$3
programs=("${@:4}")

expect() { [[ $1 == "$2" ]] || { echo "got '$1', not '$2'" && exit 1; }; }

# Prints what bash offers for the last of these words, or the kind of path that it would look for.
offered() {
  local COMP_WORDS=(zerod "$@") COMP_CWORD=$# COMPREPLY=()
  # shellcheck disable=SC2329  # The script calls it.
  compopt() { echo -n "<$2>"; }
  _zerod zerod "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
  echo "${COMPREPLY[*]}"
}

load_completion() {
  local script
  script=$("$bin/zerod" completion bash)
  eval "$script"
}

EveryProgramPrintsItsVersion() {
  local program
  for program in "${programs[@]}"; do
    expect "$("$bin/$program" --version)" "$program $version"
  done
  expect "$("$bin/zerod" serve --version)" "zerod-server $version"
  expect "$("$bin/zerod" worker --version)" "zerod-worker $version"
}

BashCompletesCommandsFlagsAndValues() {
  load_completion
  expect "$(offered tra)" train
  expect "$(offered --v)" --version
  expect "$(offered train --repro)" --reproducible
  expect "$(offered train --reproducible --prec)" --precision
  expect "$(offered train --precision '')" 'fp32 bf16 fp16'
  expect "$(offered train --precision = b)" bf16
  expect "$(offered train --steps '')" ''
  expect "$(offered train --data '')" '<default>'
  expect "$(offered train --out '')" '<dirnames>'
  expect "$(offered export '')" '<dirnames>'
  expect "$(offered export --e)" --export-dtype
  expect "$(offered serve --state '')" '<dirnames>'
  expect "$(offered worker --device c)" 'cpu cuda'
  expect "$(offered completion z)" zsh
}

BashOffersJustTheFlagsThatEachHelpShows() {
  local command shown
  load_completion
  for command in $(offered ''); do
    [[ $command != -* ]] || continue
    shown=$("$bin/zerod" "$command" --help |
      grep -oE '^( {10,12}|  -[a-zA-Z], +)(--[a-z0-9_-]+(, *)?)+' | grep -oE -e '--[a-z0-9_-]+')
    expect "$command: $(offered "$command" -- | tr ' ' '\n' | sort)" "$command: $(sort <<<"$shown")"
  done
  [[ -n $shown ]]
}

AnUnknownShellIsRefused() {
  local status=0 said
  said=$("$bin/zerod" completion csh 2>&1) || status=$?
  expect "$status" 2
  [[ $said == *"'csh' is not bash, zsh or fish"* ]]
}

"$1"
