# @package _global_
# POLAR-LOC: local weights only.
defaults: [polar, _self_]
model:
  global_weights: false
