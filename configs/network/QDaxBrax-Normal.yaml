_target_: refqd_mpi.policies.policy.Network
name: QDaxBrax-Normal
