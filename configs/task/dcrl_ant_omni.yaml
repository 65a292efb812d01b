# @package _global_
task:
  _target_: refqd_mpi.tasks.dcrl.DcrlAntOmni
  name: dcrl_ant_omni
  robot: ant
  offset_per_step: 0.0
  episode_len: 250
  total_steps: 256_000_000
framework:
  n_centroids: 1024
