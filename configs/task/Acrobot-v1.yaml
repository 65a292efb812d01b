# @package _global_
task:
  _target_: refqd_mpi.tasks.gym.Gym
  name: Acrobot-v1
framework:
  total_num_gens: 250
