#!/usr/bin/env bash
# containers_test.sh BUILD NAME: shared memory between containers and between users (scenario E10).
set -euo pipefail

# The tests make networks, so they run in a network namespace of their own.
if [[ $2 != *Users* && ! ${GDRPC_TEST_UNSHARED-} ]]; then
  as_root=()
  ((EUID == 0)) || as_root=(--map-root-user)
  if ! unshare "${as_root[@]}" --net --pid --fork --mount true; then
    echo "skipped: this user cannot make namespaces" >&2
    exit 77
  fi
  GDRPC_TEST_UNSHARED=1 exec unshare "${as_root[@]}" --net "$0" "$@"
fi

# shellcheck source=test/example/harness.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../example/harness.sh"

has_own_network() { [[ $(readlink "/proc/$1/ns/net") != "$(readlink /proc/self/ns/net)" ]]; }

# Starts the server in this network, and makes the client's beside it.
start_containers() {
  unshare --net sleep infinity &
  holder=$!
  eventually has_own_network $holder
  ip link add outer type veth peer name inner netns $holder
  ip address add 198.18.0.1/24 dev outer
  ip link set outer up
  nsenter --target $holder --net sh -c 'ip address add 198.18.0.2/24 dev inner; ip link set inner up'
  mkdir "$scratch/sockets" "$scratch/mount"
  start_server "$bin/echo_server" --listen=198.18.0.1:0 "$@" || fail "the server did not start"
}

# Runs echo_client with its own network, processes and mounts. It has the socket folder under
# another name.
contained_client() {
  # shellcheck disable=SC2016 # The inner shell expands these.
  nsenter --target "$holder" --net unshare --pid --fork --mount \
    sh -c 'mount --bind "$0/sockets" "$0/mount" && exec "$@"' "$scratch" \
    "$bin/echo_client" --server="$address" --size=3M --count=2 "$@" >"$out" 2>"$err"
}

test_E10SharedFolder() {
  start_containers --memory=emulated --gdrpc_shm_socket_folder="$scratch/sockets"
  # Each container has another GPU.
  contained_client --memory=emulated --device=1 --gdrpc_shm_socket_folder="$scratch/mount" ||
    fail "status $?"
  printed '^path: shm gpudirect$'
  [[ -z $(ls -A "$scratch/sockets") ]] || fail "a socket was left in the folder"
  stop
}

test_E10NothingShared() {
  start_containers
  contained_client || fail "status $?"
  printed '^path: tcp host .*another network namespace.*shm_socket_folder'
  grep -q 'memory cannot be shared' "$err" || fail "the fallback was not logged"

  contained_client --gdrpc_shm_socket_folder="$scratch/mount" || fail "status $?"
  printed '^path: tcp host .*/mount \(shm_socket_folder\) cannot be reached'

  local status=0
  contained_client --transport=shm || status=$?
  failed_with $status 'shm was demanded.*another network namespace' echo_client
  stop
}

test_DifferentUsers() {
  ((EUID == 0)) || skip "only root can start a process as another user"
  start_server "$bin/echo_server" || fail "the server did not start"
  # By descriptor, since that user may be unable to enter the build folder.
  setpriv --reuid=12345 --regid=12345 --clear-groups /proc/self/fd/3 --server="$address" \
    3<"$bin/echo_client" >"$out" 2>"$err" || fail "status $?"
  printed '^path: (tcp|rdma) host .*runs as user 0 and this process as user 12345'
  stop
}

run_test "$2"
