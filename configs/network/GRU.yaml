_target_: refqd_mpi.policies.gru.GRUSettings
name: GRU
