hopper:
  words: task=hopper_uni emitter=ME engine=cuda network.mlp_hidden_layer_sizes=[64,64] emitter.env_batch_size=16384
  caps: {}
ant:
  words: task=ant_uni emitter=ME engine=cuda network.mlp_hidden_layer_sizes=[64,64] emitter.env_batch_size=16384
  caps: {}
mj_hopper:
  words: task=mj_hopper_uni emitter=ME engine=cuda
  caps: {}
own:
  words: task=benchmarks.gpu.own_task:hiker emitter=ME network=GRU engine=cuda
  caps: {}
xla:
  words: task=hopper_uni emitter=ME engine=xla device=gpu
  caps: {}
default:
  words: engine=cuda
  caps: {}
PGA-ME:
  words: task=ant_uni emitter=PGA-ME engine=cuda
  caps: {}
DCRL-ME:
  words: task=dcrl_hopper_uni emitter=DCRL-ME device=learner_gpu
  caps: {}
DQN-ME:
  words: task=Pong-v5 emitter=DQN-ME-G device=gpu framework.n_centroids=20 task.episode_len=3 emitter.replay_buffer_size=20000
  caps: {}
Ref-DQN-ME:
  words: task=Pong-v5 emitter=Ref-DQN-ME device=learner_gpu task.episode_len=3 emitter.replay_buffer_size=20000
  caps: {}
ASCII-ME:
  words: task=hopper_uni emitter=ASCII-ME network=GRU engine=cuda
  caps: {}
GA:
  words: framework=GA task=hopper_uni engine=cuda
  caps: {}
GPI-PD:
  words: framework=GPI-PD device=gpu framework.dynamics_rollout_starts=100 framework.dynamics_train_freq=200 framework.dynamics_rollout_freq=200
  caps: {}
