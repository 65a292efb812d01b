format_version: 1
seed: 1
typ: main
overlap: false
engine: auto
chunk_size: 5
device: auto
generations: 4
max_time: null
timeout: 1800.0
out: ME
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
  name: hopper_uni
  episode_len: 10
  total_steps: 150000000
  log_period: 1
  reeval_period: 1
  random_starts: false
  robot: hopper
  offset_per_step: 0.9
  backend: spring
emitter:
  name: ME
  env_batch_size: 5
  reeval_factor: 3
  repertoire_type: CPU
  repertoire_kwargs:
    depth: 1
  refresh_depth: 0
  iso_sigma: 0.005
  line_sigma: 0.05
network:
  name: QDaxBrax-Normal
  mlp_hidden_layer_sizes:
  - 8
  - 8
