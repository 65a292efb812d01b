# The jobs of .ci/gpu-compile, and the most that each of their programs may take on an H100.
#   kernels  launches and copies in a call. A loop of unknown length counts once.
#   step     those of one iteration of the program's longest loop
#   MB       arguments, results and temporaries
#   stack    the bytes that each thread of one of our own kernels spills
# A step on engine=cuda may have 20 kernels. The other caps leave about a quarter to spare.
# Atari's jobs are cut down only so that the run that finds their programs is quick.

hopper:
  words: task=hopper_uni emitter=ME engine=cuda network.mlp_hidden_layer_sizes=[64,64] emitter.env_batch_size=16384
  caps:
    rollout.xla_rollout.episodes: {kernels: 31, step: 20, MB: 880}
    evaluator.device_store.replaced: {kernels: 5, MB: 870}
    evaluator.device_builder.chunk: {kernels: 1300, step: 6, MB: 1100}
    evaluator.device_store.take: {kernels: 4, MB: 450}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 256}
ant:
  words: task=ant_uni emitter=ME engine=cuda network.mlp_hidden_layer_sizes=[64,64] emitter.env_batch_size=16384
  caps:
    rollout.xla_rollout.episodes: {kernels: 32, step: 20, MB: 1200}
    evaluator.device_store.replaced: {kernels: 5, MB: 1100}
    evaluator.device_builder.chunk: {kernels: 1600, step: 6, MB: 1400}
    evaluator.device_store.take: {kernels: 4, MB: 570}
    the reset's kernel: {stack: 820}
    the step's kernel: {stack: 2000}
mj_hopper:
  words: task=mj_hopper_uni emitter=ME engine=cuda
  caps:
    rollout.xla_rollout.episodes: {kernels: 31, step: 20, MB: 92}
    evaluator.device_store.replaced: {kernels: 5, MB: 440}
    evaluator.device_builder.chunk: {kernels: 4, MB: 480}
    evaluator.device_store.take: {kernels: 4, MB: 390}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 2800}
own:
  words: task=benchmarks.gpu.own_task:hiker emitter=ME network=GRU engine=cuda
  caps:
    rollout.xla_rollout.episodes: {kernels: 31, step: 20, MB: 7}
    evaluator.device_store.replaced: {kernels: 4, MB: 24}
    evaluator.device_builder.chunk: {kernels: 4, MB: 26}
    evaluator.device_store.take: {kernels: 4, MB: 22}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 256}
xla:
  words: task=hopper_uni emitter=ME engine=xla device=gpu
  caps:
    rollout.xla_rollout.episodes: {kernels: 670, step: 580, MB: 92}
    evaluator.device_store.replaced: {kernels: 5, MB: 440}
    evaluator.device_builder.chunk: {kernels: 4, MB: 480}
    evaluator.device_store.take: {kernels: 4, MB: 390}
default:
  words: engine=cuda
  caps:
    learners.base.flat_on_device: {kernels: 4, MB: 4}
    rollout.xla_rollout.episodes: {kernels: 41, step: 20, MB: 14}
    evaluator.device_store.replaced: {kernels: 4, MB: 36}
    learners.device_replay.with_steps: {kernels: 6, MB: 140}
    evaluator.device_store.take: {kernels: 4, MB: 92}
    learners.device_replay.take: {kernels: 6, MB: 130}
    learners.td3.piece: {kernels: 51000, step: 170, MB: 79}
    learners.base.all_finite: {kernels: 94, MB: 7}
    evaluator.device_builder.chunk: {kernels: 4, MB: 36}
    evaluator.device_builder.mutants: {kernels: 2800, step: 30, MB: 16}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 940}
PGA-ME:
  words: task=ant_uni emitter=PGA-ME engine=cuda
  caps:
    rollout.xla_rollout.episodes: {kernels: 42, step: 20, MB: 110}
    evaluator.device_store.replaced: {kernels: 5, MB: 470}
    learners.device_replay.with_steps: {kernels: 6, MB: 200}
    learners.device_replay.take: {kernels: 6, MB: 190}
    learners.td3.piece: {kernels: 46000, step: 160, MB: 17}
    learners.base.all_finite: {kernels: 99, MB: 7}
    evaluator.device_builder.chunk: {kernels: 4, MB: 510}
    learners.base.flat_on_device: {kernels: 4, MB: 4}
    evaluator.device_store.take: {kernels: 4, MB: 440}
    evaluator.device_builder.mutants: {kernels: 4400, step: 46, MB: 100}
    the reset's kernel: {stack: 820}
    the step's kernel: {stack: 2000}
DCRL-ME:
  words: task=dcrl_hopper_uni emitter=DCRL-ME device=learner_gpu
  caps:
    evaluator.device_store.replaced: {kernels: 5, MB: 150}
    learners.device_replay.with_steps: {kernels: 6, MB: 100}
    learners.device_replay.take: {kernels: 6, MB: 140}
    learners.td3.piece: {kernels: 450000, step: 160, MB: 64}
    learners.base.all_finite: {kernels: 89, MB: 6}
    learners.base.flat_on_device: {kernels: 4, MB: 4}
    evaluator.device_store.take: {kernels: 4, MB: 130}
    evaluator.device_builder.mutants: {kernels: 6600, step: 46, MB: 62}
DQN-ME:
  words: task=Pong-v5 emitter=DQN-ME-G device=gpu framework.n_centroids=20 task.episode_len=3 emitter.replay_buffer_size=20000
  caps:
    policies.agent.act: {kernels: 22, MB: 2700}
    evaluator.device_store.replaced: {kernels: 5, MB: 5100}
    learners.device_replay.with_steps: {kernels: 5, MB: 190}
    learners.device_replay.take: {kernels: 5, MB: 350}
    learners.dqn.piece: {kernels: 23000, step: 79, MB: 360}
    learners.base.all_finite: {kernels: 64, MB: 84}
    evaluator.device_builder.chunk: {kernels: 4, MB: 7100}
    learners.base.flat_on_device: {kernels: 4, MB: 44}
    evaluator.device_store.take: {kernels: 4, MB: 3500}
    evaluator.device_builder.mutants: {kernels: 36000, step: 8900, MB: 4200}
Ref-DQN-ME:
  words: task=Pong-v5 emitter=Ref-DQN-ME device=learner_gpu task.episode_len=3 emitter.replay_buffer_size=20000
  caps:
    learners.base.flat_on_device: {kernels: 4, MB: 44}
    evaluator.device_store.replaced: {kernels: 4, MB: 35}
    learners.device_replay.with_steps: {kernels: 5, MB: 190}
    evaluator.device_store.take: {kernels: 4, MB: 270}
    learners.device_replay.take: {kernels: 5, MB: 350}
    learners.dqn.piece: {kernels: 27000, step: 90, MB: 590}
    learners.base.all_finite: {kernels: 64, MB: 84}
    emitters.dqn.features_on_device: {kernels: 2600, step: 15, MB: 110}
    evaluator.device_builder.mutants: {kernels: 1900, step: 21, MB: 26}
ASCII-ME:
  words: task=hopper_uni emitter=ASCII-ME network=GRU engine=cuda
  caps:
    rollout.xla_rollout.episodes: {kernels: 41, step: 20, MB: 22}
    evaluator.device_store.replaced: {kernels: 4, MB: 36}
    evaluator.device_store.take: {kernels: 4, MB: 30}
    evaluator.device_builder.chunk: {kernels: 4, MB: 41}
    learners.imitation.descend_together: {kernels: 260000, step: 7900, MB: 76}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 256}
GA:
  words: framework=GA task=hopper_uni engine=cuda
  caps:
    rollout.jax_stepper.trajectories: {kernels: 47, step: 20, MB: 7}
    the reset's kernel: {stack: 256}
    the step's kernel: {stack: 256}
GPI-PD:
  words: framework=GPI-PD device=gpu framework.dynamics_rollout_starts=100 framework.dynamics_train_freq=200 framework.dynamics_rollout_freq=200
  caps:
    learners.priorities.build: {kernels: 9, MB: 4}
    algorithms.gpi.learner.store: {kernels: 29, MB: 6}
    algorithms.gpi.learner.train: {kernels: 160, step: 140, MB: 10}
    learners.ensemble.some_batches: {kernels: 75, step: 37, MB: 6}
    learners.ensemble.predict: {kernels: 10, MB: 5}
    learners.priorities.sample: {kernels: 17, MB: 4}
    algorithms.gpi.dyna.predicted: {kernels: 29, MB: 9}
    policies.conditioned.act: {kernels: 19, MB: 5}
