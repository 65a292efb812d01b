_target_: refqd_mpi.tasks.standard.Standard
name: sphere
