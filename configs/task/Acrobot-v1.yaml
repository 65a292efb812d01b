# @package _global_
task:
  _target_: refqd_mpi.tasks.gym.Gym
  name: Acrobot-v1
framework:
  total_num_gens: 250
  population_size: 64
  mutation_std: 0.1  # At 0.01, no agent swings up for dozens of generations.
