_target_: refqd_mpi.policies.policy.SharedNetwork
name: QDaxBrax-Share
