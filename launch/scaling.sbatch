#!/bin/bash
# Seconds per generation of one job on 1, 2, 4, ... ranks. From the project's folder:
#   launch/venv.sh && sbatch --ntasks=64 launch/scaling.sbatch emitter=ME emitter.env_batch_size=1024
#SBATCH --job-name=refqd-scaling
#SBATCH --ntasks=8
#SBATCH --time=01:00:00
set -euo pipefail

for ((ranks = 1; ranks <= SLURM_NTASKS; ranks *= 2)); do
  out=logs/scaling/$SLURM_JOB_ID/$ranks
  # One core for each rank, or a few ranks would spread over the whole allocation.
  srun --mpi=pmi2 --kill-on-bad-exit --ntasks=$ranks --cpus-per-task=1 \
    .venv/bin/python -m refqd_mpi generations=22 out="$out" "$@" >/dev/null
  # From generation 2 on, since the first ones include compiling.
  awk -F, -v ranks=$ranks '
    NR == 1 { for (i = 1; i <= NF; i++) if ($i == "total_time") time = i }
    NR == 4 { start = $time }
    END { printf "%d ranks: %.4f s a generation\n", ranks, ($time - start) / (NR - 4) }
  ' "$out/metrics.csv"
done
