_target_: refqd_mpi.emitters.mome.MomeSettings
name: MOME
