_target_: refqd_mpi.emitters.cma_me.CMAMESettings
name: CMA-ME
