# shellcheck shell=bash
# What the scripts that test the programs share. Each is run as SCRIPT BUILD NAME.

lib=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../../tools/lib
# shellcheck source=tools/lib/common.sh
source "$lib/common.sh"
# shellcheck source=tools/lib/server.sh
source "$lib/server.sh"
readonly build=$1
readonly bin=$build/bin out=$scratch/out err=$scratch/err
servers_aside=()
trap 'jobs -p | xargs -r kill -KILL 2>/dev/null || true; rm -rf "$scratch"' EXIT

fail() {
  tail -n 20 "$out" "$err" "$scratch/server.err" >&2 || true
  die "FAILED: $*"
}

skip() {
  say "skipped: $*"
  exit 77
}

# shellcheck disable=SC2120 # The signal is optional.
stop() { stop_server "$@" || fail "the server ended with status $?"; }

# Leaves the running server, if there is one, to stop_all, so that another can be started.
set_server_aside() {
  [[ -z $server_pid ]] || servers_aside+=("$server_pid")
  server_pid=''
}

stop_all() {
  set_server_aside
  while ((${#servers_aside[@]})); do
    kill "${servers_aside[-1]}"
    wait "${servers_aside[-1]}" || fail "a server ended with status $?"
    unset 'servers_aside[-1]'
  done
}

# run PROGRAM [FLAG...] returns its status, and leaves its output in $out and $err.
run() {
  echo "${*@Q}"
  timeout --foreground 600 "$bin/$1" "${@:2}" >"$out" 2>"$err"
}

succeeds() { run "$@" || fail "status $?"; }

# client PROGRAM [FLAG...] must succeed against the running server.
client() { succeeds "$1" --server="$address" "${@:2}"; }

printed() { grep -Eq -- "$1" "$out" || fail "no line matches: $1"; }

json() { tail -n 1 "$out" | jq -e "$1" >/dev/null || fail "the JSON does not satisfy: $1"; }

# failed_with STATUS PATTERN PROGRAM expects status 1, and one line on stderr that matches. Lines
# that match $ignored, if that is set, do not count.
failed_with() {
  (($1 == 1)) || fail "status $1, not 1"
  [[ $(grep -Evc -- "${ignored-^$}" "$err") == 1 ]] || fail "not one line on stderr"
  grep -Eq -- "^$3: .*($2)" "$err" || fail "the error does not match: $2"
}

# refuses PATTERN PROGRAM [FLAG...]
refuses() {
  local status=0
  run "${@:2}" || status=$?
  failed_with $status "$1" "$2"
}

# eventually COMMAND... waits for it to succeed.
eventually() {
  local limit=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < limit)) || fail "never true: $*"
    sleep 0.01
  done
}

has_socket() { [[ $(readlink "/proc/$1"/fd/*) == *socket:* ]]; }

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

# start_with_peers PROGRAM [FLAG...] sets $parent, and $peers once it is connecting to them.
start_with_peers() {
  "$bin/$1" "${@:2}" >"$out" 2>"$err" &
  parent=$!
  eventually has_socket $parent
  read -ra peers <<<"$(<"/proc/$parent/task/$parent/children")"
}

# ends_with_its_peer PROGRAM [FLAG...]
ends_with_its_peer() {
  local status=0
  start_with_peers "$@"
  kill -KILL "${peers[-1]}"
  wait "$parent" || status=$?
  failed_with $status "peer process ${peers[-1]} was killed by signal 9" "$1"
}

# takes_its_peers_along COUNT PROGRAM [FLAG...]
takes_its_peers_along() {
  local peer
  start_with_peers "${@:2}"
  kill -KILL "$parent"
  ((${#peers[@]} == $1)) || fail "${#peers[@]} peers, not $1"
  for peer in "${peers[@]}"; do eventually has_ended "$peer"; done
}

needs_no_nic() { ! compgen -G '/sys/class/infiniband/*' >/dev/null || skip "this host has a NIC"; }

needs_softroce() { [[ ${GDRPC_SOFTROCE-} ]] || skip "runs inside tools/softroce"; }

run_test() {
  "test_$1"
  say "$1 passed"
}
