_target_: refqd_mpi.policies.control.SharedControlNetwork
name: QDaxBrax-Share
