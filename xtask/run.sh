#!/usr/bin/env bash
# Runs the bundle on this machine's GPU. It fails if anything does, or if there is no real GPU.
set -uo pipefail

usage() {
    echo "usage: $0 test|examples|sanitize|bench OUTDIR [ARGUMENTS FOR THE TESTS OR THE BENCHMARK...]" >&2
    exit 2
}

[ $# -ge 2 ] || usage
mode=$1
case $mode in test | examples | sanitize | bench) ;; *) usage ;; esac
mkdir -p -- "$2" && out=$(cd -- "$2" && pwd) || exit
shift 2
cd -- "$(dirname -- "$0")" || exit
export CUDRIVE_BACKEND=gpu

failed=0
attempt() {
    echo "== $*"
    timeout 1200 "$@" || { echo "== FAILED: $*"; failed=1; }
}

run_mode() {
    # Some tests choose the emulator themselves, and would pass with no GPU.
    examples/quickstart > /dev/null || { echo "== FAILED: the quickstart does not run on a GPU here"; return 1; }
    case $mode in
        test) for binary in tests/*; do attempt "$binary" --include-ignored "$@"; done ;;
        examples) for binary in examples/*; do attempt "$binary"; done ;;
        bench) attempt bench/bench "$out" "$@" ;;
        sanitize)
            # Failed calls are left to the tests, which make many on purpose.
            sanitizer=(compute-sanitizer --tool=memcheck --leak-check=full --track-stream-ordered-races=all
                --report-api-errors=no --error-exitcode=1)
            for binary in tests/*suite; do
                attempt "${sanitizer[@]}" "$binary" --include-ignored --skip=faults:: --skip=long_run "$@"
            done
            ;;
    esac
    return "$failed"
}

run_mode "$@" 2>&1 | tee -- "$out/$mode.log"
