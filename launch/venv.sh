#!/usr/bin/env bash
# Runs a command in the project's own environment, .venv, which it first installs if need be.
#   launch/venv.sh mpirun -n 8 python -m refqd_mpi generations=100
#   launch/venv.sh --dev pytest        also installs the test and lint tools
#   launch/venv.sh --gpu python ...    also installs JAX's CUDA 13 packages, pytest and QDax
# It needs only Python 3.11 or later; PYTHON=python3.12 chooses another than python3.
# UV=uv installs with uv, which is several times as fast as pip but does not read pip's settings.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
lock=run
if [[ ${1:-} == --dev || ${1:-} == --gpu ]]; then
  lock=${1#--}
  shift
fi

# The stamp is written last, so an interrupted install is taken up again.
stamp=$venv/installed-$lock
wanted=$(echo "$root"; cat "$root/locks/$lock.txt" "$root/pyproject.toml")
if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: $python is not Python 3.11 or later; name one with PYTHON=" >&2
    exit 2
  fi
  # A moved environment has the old path in its scripts, so it is made afresh.
  if [[ ! -f $venv/made-in || $(<"$venv/made-in") != "$root" ]]; then
    "$python" -m venv --clear "$venv"
    echo "$root" >"$venv/made-in"
  fi
  echo "Installing locks/$lock.txt into $venv; this takes a minute or two, once." >&2
  if [[ -n ${UV:-} ]]; then # pip then finds the packages in place.
    "$UV" pip install --quiet --python "$venv/bin/python" --no-deps -r "$root/locks/$lock.txt" >&2
  fi
  install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps)
  "${install[@]}" --requirement "$root/locks/$lock.txt" >&2
  "${install[@]}" --no-build-isolation --editable "$root" >&2
  echo "$wanted" >"$stamp"
fi

export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
(($# == 0)) || exec "$@"
