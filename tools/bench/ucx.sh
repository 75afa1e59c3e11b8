# shellcheck shell=bash
# Runs ucx_perftest, with peer.sh.

# Settings for this end and for the peer's.
ucx_here=() ucx_there=()
declare -A ucx_counts=()

# ucx_run TEST BYTES ITERATIONS [FLAG...] prints a line of JSON. UCX reports one-way times and MiB/s.
# shellcheck disable=SC2154 # From peer.sh.
ucx_run() {
  local port=$((20000 + RANDOM % 10000))
  with_peer '^Waiting for connection' env "${ucx_there[@]}" stdbuf -oL ucx_perftest -p $port -- \
    env "${ucx_here[@]}" ucx_perftest "${peer_host//[][]/}" -p $port -t "$1" -s "$2" -n "$3" \
    -w $(($3 / 10 + 1)) -f -v "${@:4}" >"$scratch/ucx" || {
    cat "$scratch/ucx" >&2
    return 1
  }
  awk -F, 'NF == 8 && $1 + 0 > 0 {
    printf "{\"p50_us\":%f,\"us_per_iteration\":%f,\"gb_per_s\":%f,\"messages_per_s\":%f}\n",
      2 * $2, $4, $6 * 1048576 / 1e9, $8 }' "$scratch/ucx"
}

# ucx_for SECONDS TEST BYTES: ucx_perftest counts iterations, so each run's rate sets the next one's
# count. A run that was much too short, as the first is, does not count.
ucx_for() {
  local key="${ucx_here[*]} $*" legs=1 count
  [[ $2 != *_lat ]] || legs=2
  for _ in 1 2 3; do
    count=${ucx_counts[$key]:-$(((16 << 20) / ($3 + 65536) + 2))}
    ucx_run "$2" "$3" "$count" >"$scratch/ucx.json" || return
    ucx_counts[$key]=$(jq -e "$1 * 1e6 / $legs / .us_per_iteration + 4 | floor" \
      "$scratch/ucx.json") || return
    ((2 * count < ${ucx_counts[$key]})) || break
  done
  cat "$scratch/ucx.json"
}
