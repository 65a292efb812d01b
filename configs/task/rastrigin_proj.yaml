# @package _global_
defaults: [sphere_proj, _self_]
task:
  name: rastrigin_proj
