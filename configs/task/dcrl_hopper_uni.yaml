# @package _global_
task:
  _target_: refqd_mpi.tasks.dcrl.DcrlLocomotion
  name: dcrl_hopper_uni
  robot: hopper
  offset_per_step: 0.0
  episode_len: 1000
  total_steps: 1_024_000_000
framework:
  n_centroids: 1024
