# @package _global_
defaults: [sphere_proj, _self_]
task:
  name: arm_proj
  start_sigma: 0.1
