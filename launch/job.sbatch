#!/bin/bash
# One run on several nodes, which outlives a lost node and requeues itself until it has finished.
# From the project's folder:
#   launch/venv.sh && sbatch launch/job.sbatch task=ant_uni emitter.env_batch_size=512
#SBATCH --job-name=refqd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

source refqd_mpi/cluster/requeue.sh
# For Open MPI, --mpi=pmix.
run_with_requeue .venv/bin/python -m refqd_mpi retry -- \
  srun --mpi=pmi2 --kill-on-bad-exit .venv/bin/python -m refqd_mpi "$@"
