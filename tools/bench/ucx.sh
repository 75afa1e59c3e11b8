# shellcheck shell=bash
# Runs ucx_perftest, with peer.sh.

# Settings for this end and for the peer's.
ucx_here=() ucx_there=()
declare -A ucx_rates=()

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

# ucx_for SECONDS TEST BYTES: ucx_perftest counts iterations, so a short first run finds how many.
ucx_for() {
  local key="${ucx_here[*]} $2 $3" legs=1
  [[ $2 != *_lat ]] || legs=2
  if [[ -z ${ucx_rates[$key]-} ]]; then
    ucx_run "$2" "$3" $(((64 << 20) / ($3 + 16384) + 1)) >"$scratch/pilot" || return
    ucx_rates[$key]=$(jq -e "1e6 / $legs / .us_per_iteration" "$scratch/pilot") || return
  fi
  ucx_run "$2" "$3" "$(awk "BEGIN { printf \"%d\", ${ucx_rates[$key]} * $1 + 4 }")"
}
