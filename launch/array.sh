#!/usr/bin/env bash
# The paper's grid of 50 runs as one job array. Run it on a login node, from the project's folder.
# Run it again at any time to submit what is unfinished; add dry_run=true to see the script.
set -euo pipefail

launch/venv.sh python -m refqd_mpi sweep slurm=launch/site.yaml \
  task=hopper_uni,walker2d_uni,halfcheetah_uni,ant_uni,humanoid_uni \
  emitter=PGA-ME,Ref-PGA-ME \
  seed=1,2,3,4,5 \
  "$@"
