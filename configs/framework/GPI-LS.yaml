# @package _global_
defaults:
  - GPI-PD
  - _self_

framework:
  name: GPI-LS
  dyna: false
  gpi_pd: false
