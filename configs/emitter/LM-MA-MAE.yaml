_target_: refqd_mpi.emitters.cma_mae.LMMAMAESettings
name: LM-MA-MAE
