# @package _global_
# POLAR-GLO: global weights only.
defaults: [polar, _self_]
model:
  local_weights: false
