# @package _global_
# Where only treasure counts, a wasted step costs 1% of the value, and a larger error makes the
# submarine circle. So these settings are about precision.
task:
  _target_: refqd_mpi.tasks.gym.Gym
  name: deep-sea-treasure-v0
  total_steps: 40_000
framework:
  net_arch: [128, 128, 128]
  num_nets: 1
  one_hot_levels: 11
  drop_rate: 0.0
  learning_rate: 2.0e-3
  learning_rate_half_life: 5000
  batch_size: 64
  min_priority: 0.1
  gradient_updates: 3
  warmup_steps: 0
  target_net_update_freq: 100
  buffer_size: 65_536
  initial_epsilon: 1.0
  final_epsilon: 0.2
  epsilon_decay_steps: 10_000
  timesteps_per_iter: 1000
  eval_mo_freq: 2500
  num_eval_episodes_for_front: 1  # The sea has no chance in it.
  keep_best: true
  real_ratio: 0.75
  dynamics_net_arch: [64, 64]
  dynamics_normalize_inputs: true
  dynamics_train_freq: 2000
  dynamics_rollout_starts: 2000
  dynamics_rollout_batch_size: 2048
  dynamics_uncertainty_threshold: 0.1
  dynamics_buffer_size: 8192
  ref_point: [0.0, -25.0]
