# shellcheck shell=bash
# Runs one server at a time, on this host or another. Sourcing this sets the EXIT trap and makes
# $scratch, a temporary folder.

# A command that takes one line of shell, as ssh HOST does, and that host's address.
peer_shell=(sh -c)
peer_host=127.0.0.1
# For each program, in seconds.
time_limit=120

scratch=$(mktemp -d -t gdrpc.XXXXXX)
peer_pid=''
trap 'stop_peer || true; rm -rf "$scratch"' EXIT

# quoted WORD... for any POSIX shell.
quoted() { printf "'%s' " "${@//\'/\'\\\'\'}"; }

# on_peer COMMAND... runs a short command there.
on_peer() { "${peer_shell[@]}" "$(quoted "$@")" </dev/null; }

# start_peer PATTERN COMMAND... starts a server, waits for a line that matches, and sets $address to
# the pattern's group. The server stops when its stdin closes, since a signal does not pass ssh;
# `timeout` only adds SIGKILL for one that hangs.
start_peer() {
  local pattern=$1 line
  shift
  rm -f "$scratch"/peer.{in,out,err}
  mkfifo "$scratch"/peer.{in,out}
  "${peer_shell[@]}" "exec 3<&0; timeout --foreground -k 10 0 $(quoted "$@") </dev/null & pid=\$!
    { read -r _ <&3; kill \$pid; } >/dev/null 2>&1 & wait \$pid" \
    <"$scratch/peer.in" >"$scratch/peer.out" 2>>"$scratch/peer.err" &
  peer_pid=$!
  exec {peer_input}>"$scratch/peer.in" {peer_output}<"$scratch/peer.out"
  while read -r -t "$time_limit" -u "$peer_output" line; do
    if [[ $line =~ $pattern ]]; then
      address=${BASH_REMATCH[1]-}
      return
    fi
    echo "$line" >>"$scratch/peer.err"
  done
  stop_peer || true
  return 1
}

# Fails if the server did, or has not stopped in time.
stop_peer() {
  local pid=$peer_pid status=0
  [[ $pid ]] || return 0
  peer_pid=''
  exec {peer_input}>&-
  if ! timeout "$time_limit" cat <&"$peer_output" >>"$scratch/peer.err"; then
    echo "the server does not stop" >>"$scratch/peer.err"
    kill -KILL "$pid"
  fi
  exec {peer_output}<&-
  wait "$pid" || status=$?
  ((status == 0 || status == 128 + 15))
}

limited() { timeout --foreground -v -k 1 "$time_limit" "$@"; }

# with_peer PATTERN SERVER... -- CLIENT... runs a client beside its server, and fails if either
# does. In the client's words, {} stands for the server's address.
with_peer() {
  local server=() status=0
  while [[ $1 != -- ]]; do
    server+=("$1")
    shift
  done
  shift
  if start_peer "${server[@]}"; then
    limited "${@//'{}'/$address}" || status=$?
    stop_peer || status=1
  else
    status=1
  fi
  ((status == 0)) || cat "$scratch/peer.err" >&2
  return "$status"
}

# pair SERVER... -- CLIENT... is with_peer for programs that take --listen and --server.
pair() {
  with_peer '^listening on (.+)' "$1" --listen="$peer_host:0" "${@:2}" --server='{}'
}
