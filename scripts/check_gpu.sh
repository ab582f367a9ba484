#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks on an NVIDIA card, straight from the checkout.
# Usage: scripts/check_gpu.sh [PART...]. Reports go to $OUT, by default build/bench.
# With no part it runs the most valuable ones, and ends within 10 minutes.
# Each part and each test has a limit, since a kernel's barrier mistake hangs the card.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels" PYTHONUNBUFFERED=1 JAX_PLATFORMS=cuda,cpu
export python=${PYTHON:-python3} out=${OUT:-build/bench}
mkdir -p "$out/tests"
exec > >(tee -a "$out/log.txt") 2>&1 # Whatever cuts the run short, its results so far are there.
trap "exec >&- 2>&-; wait $!" EXIT

limited() { # The seconds allowed, then a command. Nothing that it starts outlives it.
    timeout -k 2 "$@" &
    local group=$! # timeout leads a process group of its own.
    trap "kill -KILL -- -$group; exit 130" INT TERM
    wait "$group"
    local status=$?
    for _ in {1..50}; do # Until they have given the card back.
        kill -KILL -- "-$group" 2>/dev/null || break
        sleep 0.1
    done
    return $status
}

# Elsewhere the tests would skip, and that would look like a pass.
limited 25 "$python" -c '
import jax, cbjax_kernels, sys
obstacle = cbjax_kernels.mosaic_obstacle(jax.devices()[0], "bfloat16")
sys.exit(obstacle and f"This is for the Mosaic GPU kernels, and {obstacle}.")' || exit 1

# Without the project's addopts, pytest needs no xdist.
one_test() { # A test's id. Its output stays in a file of its own.
    local log=$out/tests/${1//[^[:alnum:]_-]/_}.log
    # With --foreground it stays in its part's process group, and so ends with the part.
    if timeout --foreground -k 2 150 \
        "$python" -m pytest -o addopts= -q --tb=short -s -m gpu "$1" >"$log" 2>&1; then
        echo "$(grep -q ' passed' "$log" && echo passed || echo skipped): $1"
        grep -h 'times that of' "$log" || true
    else
        echo "FAILED with status $?: $1"
        tail -n 15 "$log"
        return 1
    fi
}
export -f one_test

gpu_tests() ( # Runs these files' tests in order, a process for each and several at a time.
    # They share the card, so none may reserve most of it. Autotuning the references' many shapes
    # would take longer than the tests.
    export XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS=--xla_gpu_autotune_level=0
    export processes=$(($(nproc) < 12 ? $(nproc) : 12))
    limited "$seconds" bash -o pipefail -c '
        "$python" -m pytest -o addopts= --collect-only -q -m gpu "$@" | grep :: |
            xargs -r -d "\n" -n 1 -P "$processes" bash -c "one_test \"\$1\"" _' _ "$@"
)
engine() { gpu_tests tests/test_gpu.py; }
kernels() { gpu_tests tests/kernels; }
tests() { gpu_tests tests/test_gpu.py tests/kernels; }

script() { limited "$seconds" "$python" -m "benchmarks.$1" "${@:2}"; }
memory() { script fill_pool; }
decodes() { script time_steps --only decodes; }
steps() { script time_steps; }
tuning() { script time_steps --only tuning; }
experts() { script time_experts step; }
speculation() { script time_speculation; }

bench() { # The report's name, then flags. The report is rewritten after each row.
    limited "$seconds" "$python" -m cbjax bench "${model:-Llama-3.1-8B}" --json "$out/$1.json" "${@:2}"
}
attention() { bench attention --kernels; }
latent() { model=DeepSeek-V2-Lite bench latent --kernels; } # Latent attention, with 16 heads.
# With --warmup the programs compile side by side, and once for all workloads.
headline() { bench headline --warmup --workload={few,ragged,top-p,greedy}; }
targets() { bench targets --warmup --workload={few,many,ragged,longer,greedy,top-p}; }
fp8() ( # `few` in bfloat16 and with FP8 weights, then long contexts with and without FP8 KV.
    seconds=$((seconds / 4))
    bench few-bfloat16 --workload=few && bench few-fp8 --workload=few --quantization=fp8 &&
        bench longer-bfloat16 --workload=longer &&
        bench longer-fp8-kv --workload=longer --kv-dtype=float8_e4m3fn
)
startup() ( # Cold, then warm: with the programs that a workload needs, then with them all.
    export JAX_COMPILATION_CACHE_DIR=$(mktemp -d)
    trap 'rm -r "$JAX_COMPILATION_CACHE_DIR"' EXIT
    for cache in cold warm; do seconds=120 bench "startup-$cache" || exit; done
    rm -r "$JAX_COMPILATION_CACHE_DIR"/*
    for cache in cold warm; do seconds=300 bench "warmup-$cache" --warmup || exit; done
)
suite() { seconds=3600 bench suite --workload suite --compare transformers; }

status=0
run() { # A part, and the seconds allowed.
    local seconds=$(($2 > 0 ? $2 : 1)) # To timeout, 0 is no limit.
    echo "== $1, after $SECONDS s"
    "$1" || { echo "== $1 FAILED with status $?"; status=1; }
}

parts=(tests decodes headline engine kernels memory steps tuning experts speculation attention latent targets fp8 startup suite)
for part in "$@"; do
    [[ " ${parts[*]} " == *" $part "* ]] || { echo "The parts are: ${parts[*]}."; exit 2; }
done
for part in "$@"; do run "$part" "${PART_SECONDS:-540}"; done
if [ $# -eq 0 ]; then # Each has to end by a fixed time, and so gets what those before it leave.
    run tests $((230 - SECONDS))
    run decodes $((390 - SECONDS))
    run headline $((580 - SECONDS))
fi
exit $status
