# How `sweep slurm=launch/site.yaml` submits runs. Copy it and fill in your cluster's names.
ranks: 8       # MPI ranks for each run
parallel: 20   # runs at once
warning: 2m    # a run saves and requeues this long before its time limit

sbatch:        # any long option of sbatch
  time: 04:00:00
  mem: 8G
  # partition: cpu
  # account: my-project

# setup:       # shell lines that run before the launcher
#   - module load openmpi
# launcher: srun --mpi=pmix --kill-on-bad-exit
