# shellcheck shell=bash
# Runs one server at a time beside a script, and stops it when the script ends. Sourcing this sets
# the EXIT trap and makes $scratch, a temporary folder.

scratch=$(mktemp -d -t gdrpc.XXXXXX)
server_pid=''
trap 'stop_server KILL 2>/dev/null || true; rm -rf "$scratch"' EXIT

# start_server PROGRAM [FLAG...] starts it on a free loopback port and sets $address. If the server
# ends instead, this fails, and $scratch/server.err says why.
start_server() {
  local line=''
  rm -f "$scratch/server.out"
  mkfifo "$scratch/server.out"
  "$1" --listen=127.0.0.1:0 "${@:2}" >"$scratch/server.out" 2>"$scratch/server.err" &
  server_pid=$!
  exec {server_output}<"$scratch/server.out"
  read -r -t 120 -u "$server_output" line || true
  if [[ ! $line =~ ^listening\ on\ ([^ ]+) ]]; then
    stop_server KILL 2>/dev/null || true
    return 1
  fi
  # shellcheck disable=SC2034 # For the script that sources this.
  address=${BASH_REMATCH[1]}
}

# stop_server [SIGNAL] returns the server's exit status.
stop_server() {
  local pid=$server_pid status=0
  [[ $pid ]] || return 0
  server_pid=''
  kill -s "${1:-TERM}" "$pid" 2>/dev/null || true
  wait "$pid" || status=$?
  exec {server_output}<&-
  return "$status"
}

# with_echo_server BIN TRANSPORT MEMORY CLIENT [FLAG...] runs BIN/CLIENT against its own
# BIN/echo_server, with that transport and memory at both ends. It fails if either does.
with_echo_server() {
  local folder=$1 both=("--transport=$2" "--memory=$3") status=1
  if start_server "$folder/echo_server" "${both[@]}"; then
    status=0
    "$folder/$4" --server="$address" "${both[@]}" "${@:5}" || status=$?
    stop_server TERM || status=$?
  fi
  ((status == 0)) || cat "$scratch/server.err" >&2
  return "$status"
}

# has_gpu BIN says whether the programs in BIN can use a GPU. If not, $scratch/server.err says why.
has_gpu() { start_server "$1/echo_server" --transport=tcp --memory=cuda && stop_server TERM; }

require_gpu() { has_gpu "$1" || die "no usable GPU: $(tail -n 1 "$scratch/server.err")"; }
