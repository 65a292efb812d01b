_target_: refqd_mpi.policies.atari.AtariNetwork
name: Atari-Normal
