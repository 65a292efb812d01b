own:
  words: task=benchmarks.gpu.own_task:hiker emitter=ME network=GRU engine=cuda
  caps: {}
mj_hopper:
  words: task=mj_hopper_uni emitter=ME engine=cuda
  caps: {}
xla:
  words: task=hopper_uni emitter=ME engine=xla device=gpu
  caps: {}
DCRL-ME:
  words: task=dcrl_hopper_uni emitter=DCRL-ME device=learner_gpu
  caps: {}
ASCII-ME:
  words: task=hopper_uni emitter=ASCII-ME network=GRU engine=cuda
  caps: {}
GPI:
  words: framework=GPI-PD device=learner_gpu
  caps: {}
