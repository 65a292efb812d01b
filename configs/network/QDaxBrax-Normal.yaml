_target_: refqd_mpi.policies.control.ControlNetwork
name: QDaxBrax-Normal
