# @package _global_
task:
  _target_: refqd_mpi.tasks.projections.Projection
  name: sphere_proj
  start_sigma: 0.5
  total_steps: 5_400_000
  log_period: 100  # A snapshot of 10,000 cells is large, and a measurement plays them all.

# Defaults for other parts, each for all emitters or for those named. Later ones win. They are those
# of Fontaine and Nikolaidis (GECCO 2023), where one deviation serves every method.
implied:
  - settings:
      generations: 10_000
      framework.grid_shape: [100, 100]
  - emitters: [ME, DNS, CMA-ME, CMA-MAE, sep-CMA-MAE, LM-MA-MAE]
    settings:
      emitter.env_batch_size: 540
  - emitters: [ME, DNS, Extract-ME]
    settings:
      emitter.iso_sigma: ${task.start_sigma}
      emitter.line_sigma: 0.2
  - emitters: [CMA-ME, CMA-MAE, sep-CMA-MAE, LM-MA-MAE]
    settings:
      emitter.sigma0: ${task.start_sigma}
  - emitters: [CMA-MAE, sep-CMA-MAE, LM-MA-MAE]
    settings:
      emitter.archive_learning_rate: 0.01
      emitter.threshold_min: 0.0
  - emitters: [sep-CMA-MAE, LM-MA-MAE]
    settings:
      emitter.n_emitters: 15
  # Nothing is published for the rest. They make about as many evaluations in a generation.
  - emitters: [Extract-ME]
    settings:
      emitter.env_batch_size: 202
  - emitters: [MEMES]
    settings:
      emitter.env_batch_size: 20
      emitter.n_pairs: 13
      emitter.sample_sigma: ${task.start_sigma}
      emitter.learning_rate: ${task.start_sigma}
