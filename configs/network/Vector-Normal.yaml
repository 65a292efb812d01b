_target_: refqd_mpi.policies.vector.NoNetwork
name: Vector-Normal
