#!/usr/bin/env bash
# Installs this checkout into a new environment, as a user would, and generates text from there.
# Usage: scripts/check_install.sh PYTHON [--lowest]
# With --lowest, each dependency is at its lower bound.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT

"${1:?Name a Python, such as python3.12}" -m venv "$environment"
cd "$environment" # So that nothing is imported from the checkout.
case "${2:-}" in
    "") bin/pip install -q --no-compile "$project[serve]" ;;
    --lowest)
        bin/pip install -q uv
        bin/uv pip install -q --python bin/python --resolution lowest-direct "$project[serve]"
        ;;
    *) echo "The only option is --lowest." >&2 && exit 2 ;;
esac
bin/python --version
bin/pip list --format=freeze | grep -E '^(jax|flax|transformers)=='

bin/python -c 'import cbjax.server.app, cbjax.jobs.job'
answer=$(XDG_CACHE_HOME=$environment HF_HOME=${HF_HOME:-~/.cache/huggingface} \
    bin/cbjax generate HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0 --max-new-tokens 16 \
    --prompt "What is the capital of France?")
echo "$answer"
[ "$answer" = "The capital of France is Paris." ] || { echo "That is not transformers' answer." >&2; exit 1; }
