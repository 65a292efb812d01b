_target_: refqd_mpi.emitters.cma_mae.SepCMAMAESettings
name: sep-CMA-MAE
