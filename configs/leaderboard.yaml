# What the command leaderboard tunes each method among: its preset's defaults, and two guesses for
# two minutes of one core with 64-64 policies on a robot. Every method has as many candidates.
ME:
  - defaults
  - emitter.env_batch_size=256 emitter.iso_sigma=0.01 emitter.line_sigma=0.1
  - emitter.env_batch_size=256 emitter.iso_sigma=0.02 emitter.line_sigma=0.2

# The defaults spend nearly all their time on gradients, so the guesses have small critics.
PGA-ME:
  - defaults
  - emitter.env_batch_size=256 emitter.proportion_mutation_ga=0.75
    emitter.critic_net.mlp_hidden_layer_sizes=[64,64] emitter.critic_learning_rate=1e-3
    emitter.batch_size=64 emitter.num_pg_training_steps=20 emitter.policy_learning_rate=2e-3
  - emitter.env_batch_size=512 emitter.proportion_mutation_ga=0.95
    emitter.iso_sigma=0.01 emitter.line_sigma=0.1
    emitter.critic_net.mlp_hidden_layer_sizes=[128,128] emitter.critic_learning_rate=1e-3
    emitter.greedy_learning_rate=1e-3 emitter.batch_size=64 emitter.num_pg_training_steps=30

# By default the trunk trains for 600 generations. The guesses freeze it after 33 and after 67,
# and refresh every 20 generations, so that the elites' scores catch up with it.
Ref-PGA-ME:
  - defaults
  - emitter.env_batch_size=256 emitter.proportion_mutation_ga=0.75
    emitter.iso_sigma=0.02 emitter.line_sigma=0.1
    emitter.critic_net.mlp_hidden_layer_sizes=[64,64] emitter.critic_learning_rate=1e-3
    emitter.batch_size=64 emitter.num_pg_training_steps=20 emitter.decision_learning_rate=5e-3
    emitter.num_decision_updating_representation=10 emitter.reeval_factor=2
    emitter.representation_lr_decay_rate=0.9 emitter.representation_lr_floor=1e-5
  - emitter.env_batch_size=512 emitter.proportion_mutation_ga=0.95
    emitter.iso_sigma=0.05 emitter.line_sigma=0.1
    emitter.critic_net.mlp_hidden_layer_sizes=[128,128] emitter.critic_learning_rate=1e-3
    emitter.greedy_learning_rate=1e-3 emitter.num_pg_training_steps=30
    emitter.decision_learning_rate=5e-3
    emitter.num_decision_updating_representation=5 emitter.reeval_factor=2
    emitter.representation_lr_decay_rate=0.95 emitter.representation_lr_floor=1e-5

# An imitating child costs many episodes' time, so the guesses make fewer, with fewer steps.
ASCII-ME:
  - defaults
  - emitter.proportion_mutation_ga=0.75 emitter.num_pg_training_steps=8
  - emitter.proportion_mutation_ga=0.9 emitter.num_pg_training_steps=16
    emitter.iso_sigma=0.01 emitter.line_sigma=0.1

sep-CMA-MAE:
  - defaults
  - emitter.sigma0=0.05 emitter.archive_learning_rate=0.01
  - emitter.sigma0=0.02 emitter.archive_learning_rate=0.1 emitter.n_emitters=10

# Only the means enter the archive, so the guesses spend fewer samples on each.
MEMES:
  - defaults
  - emitter.n_pairs=8 emitter.env_batch_size=32
  - emitter.n_pairs=16 emitter.env_batch_size=8 emitter.sample_sigma=0.05 emitter.learning_rate=0.02

Extract-ME:
  - defaults
  - emitter.samples=1 emitter.iso_sigma=0.01 emitter.line_sigma=0.1
  - emitter.samples=1 emitter.iso_sigma=0.02 emitter.line_sigma=0.2 emitter.n_extracted=256
