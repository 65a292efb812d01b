# @package _global_
defaults:
  - /task: Acrobot-v1
  - _self_

framework:
  _target_: refqd_mpi.algorithms.ga.settings.GASettings
  name: GA
