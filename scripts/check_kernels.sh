#!/usr/bin/env bash
# Runs every case of every kernel in the PTX simulator, for every architecture, on the oldest jax
# that has the kernels and on the newest. It needs no GPU.
# Usage: scripts/check_kernels.sh [PYTHON [PYTEST OPTION...]], with a Python from 3.12 on.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-python3}

status=0
for versions in newest oldest; do
    environment=build/kernels-$versions
    pins=()
    [ $versions = newest ] || pins=(--constraint .ci/oldest-kernels.txt)
    "$python" -m venv --clear "$environment"
    "$environment/bin/pip" install -q "${pins[@]}" -e '.[compile]' hypothesis pytest pytest-xdist
    echo "== $("$environment/bin/pip" list --format=freeze | grep '^jax==')"
    "$environment/bin/pytest" -n auto -m simulates "${@:2}" \
        tests/kernels tests/ptx tests/execution/test_selfcheck.py || status=1
done
exit $status
