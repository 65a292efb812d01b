# @package _global_
task:
  _target_: refqd_mpi.tasks.gym.Gym
  name: deep-sea-treasure-v0
  total_steps: 40_000
framework:
  net_arch: [64, 64, 64]
  drop_rate: 0.0
  learning_rate: 1.0e-3
  learning_rate_half_life: 6000  # Neighbours on the front differ by less than a steady rate's noise.
  batch_size: 64
  gradient_updates: 3
  warmup_steps: 0
  target_net_update_freq: 100
  buffer_size: 32_768
  initial_epsilon: 1.0
  final_epsilon: 0.2
  epsilon_decay_steps: 10_000
  timesteps_per_iter: 2000
  eval_mo_freq: 2000
  num_eval_episodes_for_front: 1  # The sea has no chance in it.
  dynamics_net_arch: [64, 64]
  dynamics_train_freq: 1000
  dynamics_rollout_starts: 2000
  dynamics_rollout_batch_size: 2048
  dynamics_buffer_size: 8192
  ref_point: [0.0, -25.0]
