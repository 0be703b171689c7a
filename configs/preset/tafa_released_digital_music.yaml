# @package _global_
# The authors' settings for Amazon Digital Music.
defaults: [tafa_released, _self_]
model:
  encoder_dim: 500
  fusion_dim: 256
  dropout: 0.5
  l2: 1
  nce_root: 1.0
