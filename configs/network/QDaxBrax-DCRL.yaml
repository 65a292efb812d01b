_target_: refqd_mpi.policies.control.ReluNetwork
name: QDaxBrax-DCRL
