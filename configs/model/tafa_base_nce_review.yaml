# @package _global_
# Section 4.6: both heads and both encoders, concatenated instead of fused.
defaults: [tafa, _self_]
model:
  fusion: false
