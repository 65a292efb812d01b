# @package _global_
# The published example's settings.
task:
  _target_: refqd_mpi.tasks.gym.Gym
  name: minecart-v0
  total_steps: 150_000
framework:
  gamma: 0.98
  initial_epsilon: 1.0
  final_epsilon: 0.05
  epsilon_decay_steps: 50_000
  target_net_update_freq: 200
  buffer_size: 200_000
  ref_point: [0.0, 0.0, -200.0]
