#!/usr/bin/env bash
# Tries the newest jax and flax, whatever their upper bounds in pyproject.toml: first an install
# that generates, and then the tests that depend on jax. If all pass, the bounds can be raised.
# Usage: scripts/try_newest.sh [PYTHON], with a Python from 3.12 on.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${1:-python3}" | xargs realpath --no-symlinks)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"
sed -i -E 's/^( *"(jax|flax)>=[0-9.]+),<=[0-9.]+"/\1"/' pyproject.toml
grep -E '^ *"(jax|flax)>=' pyproject.toml

scripts/check_install.sh "$python"
"$python" -m venv .venv
.venv/bin/pip install -q -e '.[compile,test]'
.venv/bin/pytest -n auto -m 'not slow or simulates or interprets or compiles or every_jax'
