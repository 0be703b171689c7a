# @package _global_
# The authors' settings for Amazon CDs and Vinyl.
defaults: [tafa_released, _self_]
model:
  encoder_dim: 500
  fusion_dim: 512
  dropout: 0.25
  l2: 0.001
  nce_root: 1.0
