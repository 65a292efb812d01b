#!/usr/bin/env bash
# Tests and times the GPU path in under 8 minutes, and saves what it finds as JSON.
#   launch/gpu.sh [FILE]                by default gpu.json
#   launch/gpu.sh --download FOLDER     on a machine with a network: fetches the packages, and stops
#   WHEELS=FOLDER launch/gpu.sh         on one without: installs from those
# If python3, or the one that PYTHON= names, has the packages already, nothing is installed.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
if [[ ${1:-} == --download ]]; then
  # One package has no wheel of its own, and building it would need the network.
  exec "$python" -m pip wheel --quiet --disable-pip-version-check --no-deps \
    --requirement "$root/locks/gpu.txt" --wheel-dir "${2:?name a folder for the packages}"
fi

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if lacking=$("$python" "$root/benchmarks/gpu/lacking.py"); then
  exec "$python" -m benchmarks.gpu.measure "$@"
fi
echo "$python lacks ${lacking:-what this needs}, so this uses $root/.venv" >&2
if [[ -n ${WHEELS:-} ]]; then
  PIP_FIND_LINKS=$(cd "$WHEELS" && "$python" -c 'import pathlib; print(pathlib.Path.cwd().as_uri())')
  export PIP_FIND_LINKS PIP_NO_INDEX=1 UV=
fi
exec "$root/launch/venv.sh" --gpu python -m benchmarks.gpu.measure "$@"
