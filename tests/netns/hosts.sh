# shellcheck shell=bash
# Hosts that are network namespaces on one switch, the first of which is `head`. It needs root and
# iproute2. `tests/run netns` builds the programs, and runs the tests that source this.

bin=${ZEROD_BIN_DIR:?the folder of the built programs}
head=10.77.0.1

fail() {
  echo "FAILED: $*" >&2
  exit 1
}
[[ $EUID == 0 ]] || fail "making network namespaces needs root"
command -v ip >/dev/null || fail "it needs ip, from iproute2"

dir=$(mktemp -d)
prefix=zerod-$$
spaces=()
pids=()

clean_up() {
  local status=$? space
  if ((status != 0)); then tail -n 15 "$dir"/*.log "$dir"/root/*/logs/* >&2 || true; fi
  if ((${#pids[@]} > 0)); then kill -KILL "${pids[@]}" 2>/dev/null || true; fi
  wait 2>/dev/null
  for space in "${spaces[@]}"; do ip netns delete "$space"; done
  rm -rf "$dir"
}
trap clean_up EXIT

add_space() {
  ip netns add "$prefix-$1"
  spaces+=("$prefix-$1")
  ip -n "$prefix-$1" link set lo up
}

# add_host NAME ADDRESS. The switch has a namespace too, so this machine's network stays as it is.
add_host() {
  add_space "$1"
  ip -n "$prefix-switch" link add "to-$1" type veth peer name eth0 netns "$prefix-$1"
  ip -n "$prefix-switch" link set "to-$1" master switch up
  ip -n "$prefix-$1" address add "$2/24" dev eth0
  ip -n "$prefix-$1" link set eth0 up
}

# start HOST LOG ROLE COMMAND...
start() {
  ZEROD_CREDENTIALS=$dir/credentials/$3 ip netns exec "$prefix-$1" "$bin/zerod" "${@:4}" \
    >"$dir/$2.log" 2>&1 &
  pids+=($!)
}

zerod() {
  ZEROD_CREDENTIALS=$dir/credentials/operator ZEROD_COORDINATOR=$head:7070 \
    ip netns exec "$prefix-head" "$bin/zerod" "$@"
}

# Packets vanish, and neither end is told: the link stays up.
cut_off() { ip -n "$prefix-switch" link set "to-$1" nomaster; }
reconnect() { ip -n "$prefix-switch" link set "to-$1" master switch; }

# await WHAT COMMAND...
await() {
  local deadline=$((SECONDS + 300))
  until "${@:2}"; do
    ((SECONDS < deadline)) || fail "waited in vain until $1: $(zerod status "${job:-}")"
    sleep 0.2
  done
  echo "$1"
}

has_said() { grep -q "$2" "$dir/$1.log"; }

# field KEY: the first value of that key in the JSON on standard input.
field() { grep -o "\"$1\": *[^,}]*" | sed -n '1{s/^[^:]*: *//; s/"//g; p}'; }

unset ZEROD_TOKEN ZEROD_INSECURE ZEROD_SERVER_NAME GLOO_SOCKET_IFNAME
unset {http,https,grpc}_proxy {HTTP,HTTPS}_PROXY
add_space switch
ip -n "$prefix-switch" link add switch type bridge
ip -n "$prefix-switch" link set switch up
add_host head "$head"
