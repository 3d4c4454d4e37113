#!/usr/bin/env bash
# Runs the graphics tests and examples on this machine's GPU. It fails if anything does.
set -uo pipefail

[ $# -eq 1 ] || { echo "usage: $0 OUTDIR" >&2; exit 2; }
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit
programs=$(mktemp -d) || exit
trap 'rm -r -- "$programs"' EXIT
tar -xzf "$(dirname -- "$0")/programs.tar.gz" -C "$programs" && cd -- "$out" || exit

run_all() {
    local failed=0 binary
    for binary in "$programs"/tests/* "$programs"/examples/*; do
        echo "== ${binary##*/}"
        # The tests read the GPU's free memory, so they take turns.
        RUST_TEST_THREADS=1 timeout 300 "$binary" || { echo "== FAILED: ${binary##*/}"; failed=1; }
    done
    return "$failed"
}

run_all 2>&1 | tee graphics.log
