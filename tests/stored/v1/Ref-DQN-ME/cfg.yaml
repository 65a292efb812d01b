format_version: 1
seed: 1
typ: main
overlap: false
engine: auto
chunk_size: 3
device: auto
generations: 4
max_time: null
timeout: 1800.0
out: Ref-DQN-ME
code: wang-refqd-icml24
run: normal
resume: auto
checkpoint_generations: null
checkpoint_saving_interval: null
checkpoint_time: null
wandb: false
n_profile: 0
framework:
  name: ME
  n_centroids: 6
  n_init_cvt_samples: 600
  grid_shape: null
task:
  name: Pong-v5
  episode_len: 10
  total_steps: 150000000
  log_period: 1
  reeval_period: 1
  random_starts: false
  obs_shape:
  - 8
  - 8
  episodic_life: true
  descriptor:
  - - 2
    - 3
    - 4
    - 5
  qd_offset: 22.0
emitter:
  name: Ref-DQN-ME
  env_batch_size: 5
  reeval_factor: 3
  repertoire_type: CPU-Depth
  repertoire_kwargs:
    depth: 2
  refresh_depth: 1
  iso_sigma: 0.005
  line_sigma: 0.05
  replay_buffer_size: 701
  batch_size: 8
  greedy_learning_rate: 0.0003
  discount: 0.99
  reward_scaling: 1.0
  proportion_mutation_ga: 0.5
  representation_learning_rate: 0.0003
  representation_lr_decay_rate: 0.98
  representation_lr_floor: 1.0e-09
  num_decision_updating_representation: 3
  decision_factor: 1.0
  decision_learning_rate: 0.001
  save_emitted_representation_params: true
  num_dqn_training_steps: 7
  target_policy_update_interval: 3
  num_mutation_steps: 4
network:
  name: Atari-Share
  representation_conv_features:
  - 3
  - 4
  representation_conv_kernel_sizes:
  - - 4
    - 4
  - - 3
    - 3
  representation_conv_strides:
  - 2
  - 2
  representation_mlp_hidden_layer_sizes:
  - 8
  - 8
  mlp_hidden_layer_sizes: []
