#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks on an NVIDIA card, straight from the checkout.
# Usage: scripts/check_gpu.sh [PART...]. Reports go to $OUT, by default build/bench.
# With no part it runs the most valuable ones, whose time limits add up to under 10 minutes.
# Each part and each test has a limit, since a kernel's barrier mistake hangs the card.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels" PYTHONUNBUFFERED=1 JAX_PLATFORMS=cuda,cpu
export python=${PYTHON:-python3} out=${OUT:-build/bench}
mkdir -p "$out/tests"

# Elsewhere the tests would skip, and that would look like a pass.
timeout -k 2 25 "$python" -c '
import jax, cbjax_kernels, sys
obstacle = cbjax_kernels.mosaic_obstacle(jax.devices()[0], "bfloat16")
sys.exit(obstacle and f"This is for the Mosaic GPU kernels, and {obstacle}.")' || exit 1

# Without the project's addopts, pytest needs no xdist.
one_test() { # A test's id. Its output stays in a file of its own.
    local log=$out/tests/${1//[^[:alnum:]_-]/_}.log
    if timeout -k 2 150 "$python" -m pytest -o addopts= -q --tb=short -s -m gpu "$1" >"$log" 2>&1; then
        echo "$(grep -q ' passed' "$log" && echo passed || echo skipped): $1"
        grep -h 'times that of' "$log" || true
    else
        echo "FAILED with status $?: $1"
        tail -n 15 "$log"
        return 1
    fi
}
export -f one_test

gpu_tests() ( # The seconds allowed, then files. A process for each test, several at a time.
    # They share the card, so none may reserve most of it. Autotuning the references' many shapes
    # would take longer than the tests.
    export XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS=--xla_gpu_autotune_level=0
    export processes=$(($(nproc) < 12 ? $(nproc) : 12))
    timeout -k 2 "$1" bash -o pipefail -c '
        "$python" -m pytest -o addopts= --collect-only -q -m gpu "$@" | grep :: |
            xargs -r -d "\n" -n 1 -P "$processes" bash -c "one_test \"\$1\"" _' _ "${@:2}"
)
kernels() { gpu_tests 270 tests/kernels; }
engine() { gpu_tests 330 tests/test_gpu.py; }
tests() { gpu_tests 260 tests/kernels tests/test_gpu.py; }

script() { timeout -k 2 "$1" "$python" "scripts/$2" "${@:3}"; }
memory() { script 120 fill_pool.py; }
decodes() { script 140 time_steps.py --only decodes; }
steps() { script 290 time_steps.py; }
tuning() { script 290 time_steps.py --only tuning; }
experts() { script 290 time_experts.py step; }
speculation() { script 290 time_speculation.py; }

bench() { # The seconds allowed, the report's name, then flags.
    timeout -k 2 "$1" "$python" -m cbjax bench Llama-3.1-8B --json "$out/$2.json" "${@:3}"
}
attention() { bench 300 attention --kernels; }
headline() { bench 160 headline --workload={few,ragged,top-p,greedy}; }
targets() { bench 300 targets --workload={few,many,ragged,longer,greedy,top-p}; }
fp8() ( # `few` in bfloat16 and with FP8 weights, then long contexts with and without FP8 KV.
    bench 130 few-bfloat16 --workload=few && bench 130 few-fp8 --workload=few --quantization=fp8 &&
        bench 130 longer-bfloat16 --workload=longer &&
        bench 130 longer-fp8-kv --workload=longer --kv-dtype=float8_e4m3fn
)
startup() ( # Cold, then warm: with the programs that a workload needs, then with them all.
    export JAX_COMPILATION_CACHE_DIR=$(mktemp -d)
    trap 'rm -r "$JAX_COMPILATION_CACHE_DIR"' EXIT
    for cache in cold warm; do bench 120 "startup-$cache" || exit; done
    rm -r "$JAX_COMPILATION_CACHE_DIR"/*
    for cache in cold warm; do bench 300 "warmup-$cache" --warmup || exit; done
)
suite() { bench 3600 suite --workload suite --compare transformers; }

parts=(tests decodes headline kernels engine memory steps tuning experts speculation attention targets fp8 startup suite)
[ $# -gt 0 ] || set -- "${parts[@]:0:3}"
status=0
for part in "$@"; do
    [[ " ${parts[*]} " == *" $part "* ]] || { echo "The parts are: ${parts[*]}." >&2; exit 2; }
    echo "== $part"
    "$part" || { echo "== $part FAILED with status $?"; status=1; }
done
exit $status
