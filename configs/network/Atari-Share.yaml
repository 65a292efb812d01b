_target_: refqd_mpi.policies.atari.SharedAtariNetwork
name: Atari-Share
