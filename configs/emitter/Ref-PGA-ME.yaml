_target_: refqd_mpi.algorithms.map_elites.emitters.pga.RefPGASettings
name: Ref-PGA-ME
repertoire_kwargs:
  depth: 4
refresh_depth: 1
representation_lr_decay_rate: 0.98
