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
programs=$(mktemp -d) || exit
trap 'rm -r -- "$programs"' EXIT
tar -xzf "$(dirname -- "$0")/programs.tar.gz" -C "$programs" && cd -- "$programs" || exit
export CUDRIVE_BACKEND=gpu

failed=0
attempt() {
    echo "== $*"
    timeout 1200 "$@" || { echo "== FAILED: $*"; failed=1; }
}

# Tests that the sanitizer can't run: deliberate faults, leaks at exit and long runs.
unfit='faults::|at_exit|long_run|breaks_its_capture'
# It turns unloading into a wait that kills a capture, and faults a nested loop that waits behind a slow kernel.
unfit+='|unloading_code|loops_nest'
# It makes some calls wait for a kernel, which in these waits for the host.
unfit+='|a_pinned_copy_is_awaited|an_import_follows_its_streams_work|starts_early|signals_other_streams|urgent_kernels|does_not_tie|is_not_held_back|stream_values::.*wait'
unfit+='|blocked_threads::|blocking_calls::|futures::|many_streams::|overlap::|finished_work::|running_out::|is_ordered_as_the_kernel|a_future_resolves_after'
# These never use the GPU.
unfit+='|kernel_checks::(each_mistake|no_twin|nothing_is|the_variable|a_view|memory_that|a_copy|.*not_reported)'
unfit+='|compiling::|failing_calls::|graphics::|image_info::|interleavings::|old_drivers::|ptx_variables::|scanning::|two_devices::'
# Tests with graphs that branch or with green contexts, in which its check of stream order faults even correct programs.
branching='graph_(building|conditions)::|parallelize::|random_programs::(on|in_steps)_|joined_streams|event_midway|a_bad_update|graph_attributes::branches|two_fills_alike|an_export_that_ends|green'
# The module that loops on the device. The sanitizer faults any such loop while another process uses the GPU.
alone=graph_conditions

# A process for each module and setting, since a fault fails all later tests in its process.
sanitize() {
    local names module races group logs
    names=$(tests/suite --list "$@" | sed -n 's/: test$//p' | grep -Ev "$unfit")
    logs=$(mktemp -d)
    # The sanitizer must see every free.
    export CUDRIVE_CHECK=all
    for module in $(cut -d: -f1 <<< "$names" | uniq); do
        for races in all no; do
            mapfile -t group < <(grep "^$module::" <<< "$names" | if [ $races = no ]; then grep -E "$branching"; else grep -Ev "$branching"; fi)
            [ ${#group[@]} -gt 0 ] || continue
            while [ "$(jobs -r | wc -l)" -ge 6 ]; do wait -n; done
            [ "$module" != $alone ] || wait
            # Failed calls are left to the tests, which make many on purpose.
            attempt compute-sanitizer --tool=memcheck --leak-check=full --track-stream-ordered-races=$races \
                --report-api-errors=no --print-limit=5 --error-exitcode=1 \
                tests/suite --include-ignored --exact "${group[@]}" > "$logs/$module.$races" 2>&1 &
            [ "$module" != $alone ] || wait
        done
    done
    # The emulator reports nothing in these kernels, so neither should the sanitizer.
    if grep -q '^kernel_checks::the_twins' <<< "$names"; then
        for tool in racecheck initcheck synccheck; do
            # The test downloads whole buffers, of which some kernels write only a part.
            options=()
            [ $tool != initcheck ] || options=(--check-api-memory-access=no)
            attempt compute-sanitizer --tool=$tool "${options[@]}" --report-api-errors=no --error-exitcode=1 \
                tests/suite kernel_checks::the_twins > "$logs/twins.$tool" 2>&1 &
        done
    fi
    wait
    cat "$logs"/* || failed=1
    if grep -q '^== FAILED' "$logs"/*; then failed=1; fi
    rm -r "$logs"
}

run_mode() {
    # Some tests choose the emulator themselves, and would pass with no GPU.
    examples/quickstart > /dev/null || { echo "== FAILED: the quickstart does not run on a GPU here"; return 1; }
    case $mode in
        test)
            # glibc overwrites what is freed, so that a driver which reads it fails at once.
            export MALLOC_PERTURB_=165 GLIBC_TUNABLES=glibc.malloc.tcache_count=0
            for binary in tests/*; do [[ $binary = *.so ]] || attempt "$binary" --include-ignored "$@"; done
            ;;
        examples)
            for binary in examples/*; do attempt "$binary"; done
            for command in devices doctor; do attempt bin/cudrive $command; done
            ;;
        bench) attempt bin/bench "$out" "$@" ;;
        sanitize) sanitize "$@" ;;
    esac
    return "$failed"
}

run_mode "$@" 2>&1 | tee -- "$out/$mode.log"
