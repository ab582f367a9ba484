#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks on a Hopper card, straight from the checkout.
# Each part has its own time limit, since a kernel's barrier mistake hangs the card.
# Usage: scripts/check_gpu.sh [PART...]. Reports go to $OUT, by default build/bench.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels" PYTHONUNBUFFERED=1 JAX_PLATFORMS=cuda,cpu
export XLA_PYTHON_CLIENT_MEM_FRACTION=0.92
python=${PYTHON:-python3} out=${OUT:-build/bench}
mkdir -p "$out"

# Elsewhere the tests would skip, and that would look like a pass.
"$python" -c 'import jax; assert jax.devices()[0].compute_capability == "9.0"' ||
    { echo "This needs a Hopper GPU, and a JAX that can use it." >&2; exit 1; }

kernels() { # Autotuning the reference's many shapes would take longer than the tests.
    XLA_FLAGS=--xla_gpu_autotune_level=0 \
        timeout 270 "$python" -m pytest -q --tb=short -m gpu tests/kernels
}
engine() { timeout 330 "$python" -m pytest -q --tb=short -s -m gpu tests/test_gpu.py; }
memory() { timeout 120 "$python" scripts/fill_pool.py; }
steps() { timeout 290 "$python" scripts/time_steps.py; }
experts() { timeout 290 "$python" scripts/time_experts.py step; }

bench() { # The seconds allowed, the report's name, then flags.
    timeout "$1" "$python" -m cbjax bench Llama-3.1-8B --json "$out/$2.json" "${@:3}"
}
attention() { bench 300 attention --kernels; }
targets() { bench 300 targets --workload={few,many,ragged,longer,greedy,top-p}; }
startup() ( # Cold, then warm: with the programs that a workload needs, then with them all.
    export JAX_COMPILATION_CACHE_DIR=$(mktemp -d)
    trap 'rm -r "$JAX_COMPILATION_CACHE_DIR"' EXIT
    for cache in cold warm; do bench 120 "startup-$cache" || exit; done
    rm -r "$JAX_COMPILATION_CACHE_DIR"/*
    for cache in cold warm; do bench 300 "warmup-$cache" --warmup || exit; done
)
suite() { bench 3600 suite --workload suite --compare transformers; }

[ $# -gt 0 ] || set -- kernels engine memory steps experts attention targets startup suite
status=0
for part in "$@"; do
    echo "== $part"
    "$part" || { echo "== $part FAILED with status $?"; status=1; }
done
exit $status
