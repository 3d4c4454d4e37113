#!/usr/bin/env bash
# Runs candle on this machine's GPU. It fails if any part does, or if there is no GPU.
set -uo pipefail

[ $# -ge 1 ] || { echo "usage: $0 OUTDIR [tests] [models]" >&2; exit 2; }
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit
shift
[ $# -gt 0 ] || set -- tests models
programs=$(mktemp -d) || exit
trap 'rm -r -- "$programs"' EXIT
tar -xJf "$(dirname -- "$0")/programs.tar.xz" -C "$programs" && cd -- "$programs" || exit
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
# The driver compiles candle's PTX once, if its cache has room for all of it.
export CUDA_CACHE_MAXSIZE=4294967296

failed=0
attempt() {
    echo "== $*"
    timeout 480 "$@" || { echo "== FAILED: $*"; failed=1; }
}

run_parts() {
    for part in "$@"; do
        case $part in
            tests)
                attempt ./unit-tests cuda
                attempt ./integration-tests gpu cuda same_device
                ;;
            models) attempt ./check-cudrive compare ./check-cudarc model "$out" ;;
            *) echo "== FAILED: there is no part called $part"; failed=1 ;;
        esac
    done
    return "$failed"
}

run_parts "$@" 2>&1 | tee -- "$out/candle.log"
