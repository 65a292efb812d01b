_target_: refqd_mpi.emitters.memes.MEMESSettings
name: MEMES
