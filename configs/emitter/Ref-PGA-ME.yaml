defaults: [V-Ref-PGA-ME, _self_]
name: Ref-PGA-ME
repertoire_type: CPU-Depth
repertoire_kwargs:
  depth: 4
refresh_depth: 1
representation_lr_decay_rate: 0.98
