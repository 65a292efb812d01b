# @package _global_
defaults:
  - /task: walker2d_uni
  - /emitter: Ref-PGA-ME
  - _self_

framework:
  _target_: refqd_mpi.algorithms.map_elites.settings.MapElitesSettings
  name: ME
