#!/usr/bin/env bash
# demo.sh BIN: checked echo calls, a KV cache and a model, on the best hardware that works here.
set -euo pipefail
lib=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source=tools/lib/common.sh
source "$lib/common.sh"
# shellcheck source=tools/lib/server.sh
source "$lib/server.sh"
readonly bin=$1

# show TRANSPORT MEMORY SIZE COUNT
show() {
  echo "\$ echo_client --transport=$1 --memory=$2 --size=$3 --count=$4"
  with_echo_server "$bin" "$1" "$2" echo_client --size="$3" --count="$4" | tee "$scratch/shown"
}

# show_program PROGRAM [FLAG...] leaves out progress and logs, unless it fails.
show_program() {
  echo "\$ $*"
  "$bin/$1" "${@:2}" 2>"$scratch/log" || die "$(<"$scratch/log")"
}

# show_jobs TRANSPORT MEMORY PAGES SCALE
show_jobs() {
  local both=("--transport=$1" "--memory=$2")
  step "A KV cache's shuffled pages, with a third of the calls cancelled"
  show_program kv_transfer "${both[@]}" --layers=12 --pages="$3" --page_size=4K --cancel=0.33
  step "A model's weights, scaled down, to two receivers"
  show_program weight_sync "${both[@]}" --receivers=2 --scale="$4"
}

showed() { grep -q "^path: $1" "$scratch/shown"; }

if [[ ${2-} == --in-softroce ]]; then
  show rdma host 64 100
  show rdma host 1M 4
  show rdma emulated 4M 4
  showed 'rdma gpudirect' || die "the device attachments did not take the gpudirect path"
  show_jobs rdma emulated 64 4096
  exit
fi

if has_gpu "$bin"; then
  memory=cuda device="a real GPU"
else
  memory=emulated device="the emulated device"
  step "No working GPU, so device attachments use the emulated device"
  tail -n 1 "$scratch/server.err"
fi

step "One host, with no configuration: shared memory, then $device"
show auto host 64 1000
show auto host 16M 8
showed 'shm host' || die "two local processes did not take the shm path"
show auto "$memory" 16M 8
showed 'shm gpudirect' || die "the device attachments did not take the shm gpudirect path"
show_jobs auto "$memory" 1024 256

step "TCP: host memory, then $device"
show tcp host 64 1000
show tcp host 1M 100
show tcp "$memory" 16M 8
show_jobs tcp "$memory" 1024 256

if with_echo_server "$bin" rdma host echo_client --count=1 &>"$scratch/probe"; then
  step "RDMA on this machine's own NIC"
  show rdma host 64 1000
  show rdma host 1M 100
  if [[ $memory == cuda ]] && show rdma cuda 16M 8 && showed 'rdma gpudirect'; then
    show_jobs rdma cuda 1024 256
    step "Every byte was checked. RDMA and gpudirect ran on this machine's NIC and GPU."
    exit
  fi
  step "No gpudirect between this NIC and a GPU, so that path is shown on soft-RoCE"
else
  step "No working RDMA NIC, so RDMA uses soft-RoCE"
  head -n 1 "$scratch/probe"
fi

step "RDMA on soft-RoCE, in a virtual machine (slow, and about 20 s to start): host memory," \
  "then the emulated device"
"$lib/../softroce" "$lib/demo.sh" "$bin" --in-softroce
step "Every byte was checked. The gpudirect path ran on soft-RoCE and the emulated device."
