#!/usr/bin/env bash
# The check must refuse each of the things that the design rules out.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT

# check_of FILE HEADER [ROW]: checks a tree with that one include, and perhaps one more row.
check_of() {
  rm -rf "${tree:?}"/*
  mkdir -p "$tree/tests/architecture" "$tree/${1%/*}"
  { cat "$here/layers" && echo "${3:-}"; } >"$tree/tests/architecture/layers"
  echo "#include $2" >"$tree/$1"
  "$here/check" "$tree" 2>&1
}

# refuses MESSAGE FILE HEADER [ROW]
refuses() {
  local said
  said=$(check_of "${@:2}") || [[ $said != *"$1"* ]] || return 0
  echo "$2 includes $3, and the check did not fail with '$1': $said"
  exit 1
}

check_of engine/zero/a.cc '"core/config/config.h"'
check_of storage/job_store/job_store.cc '"rocksdb/db.h"'
refuses 'core/a.h:1: the layer core may not include storage/files.h' core/a.h '"storage/files.h"'
refuses 'of the layer io' core/a.cc '<fstream>'
refuses 'of the layer grpc' engine/zero/a.cc '"zerod/v1/records.pb.h"'
refuses 'of the layer store' engine/zero/a.cc '"storage/job_store/job_store.h"'
refuses 'of the layer models' engine/zero/a.cc '"models/spec/model_spec.h"'
refuses 'of the layer worker' client/a.cc '"worker/link/heartbeat.h"'
refuses 'of the layer torch' worker/agent/a.cc '<ATen/ATen.h>'
refuses 'of the layer torch' server/a.cc '<ATen/ATen.h>'
refuses 'of the layer store' server/jobs/a.cc '"storage/job_store/job_store.h"'
refuses 'of the layer api' client/a.cc '"zerod/engine.h"'
refuses 'of the layer core' include/zerod/a.h '"core/config/config.h"'
refuses 'no layer may include' core/a.cc '"../server/lease.h"'
refuses 'no layer may include' client/a.cc '"tests/support/temp_dir.h"'
check_of engine/torch_compat/a.cc '<torch/csrc/autograd/engine.h>'
refuses 'private parts' engine/zero/a.cc '<torch/csrc/autograd/engine.h>'
refuses 'in no layer' new/a.cu '<cstdint>'
refuses 'no row above' core/a.cc '<cstdint>' 'new | new/ | newer'
