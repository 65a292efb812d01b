defaults: [V-Ref-DQN-ME, _self_]
name: Ref-DQN-ME
repertoire_type: CPU-Depth
repertoire_kwargs:
  depth: 2
refresh_depth: 1
representation_lr_decay_rate: 0.98
