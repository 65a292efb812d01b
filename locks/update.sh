#!/usr/bin/env bash
# Rewrites the locks from pyproject.toml, with uv. Add --upgrade to move to newer versions.
# They hold exact versions for every Python from 3.11, and no download addresses.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

lock=(uv pip compile pyproject.toml --quiet --universal --python-version 3.11
  --no-header --no-annotate --extra mpich --group locked)
"${lock[@]}" --group dev --extra atari --extra morl --extra wandb --output-file locks/dev.txt "$@"
"${lock[@]}" --constraints locks/dev.txt --output-file locks/run.txt "$@"
"${lock[@]}" --constraints locks/dev.txt --group gpu --extra cuda --output-file locks/gpu.txt "$@"
