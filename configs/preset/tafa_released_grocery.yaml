# @package _global_
# The authors' settings for Amazon Grocery and Gourmet Food.
defaults: [tafa_released, _self_]
model:
  encoder_dim: 200
  fusion_dim: 128
  dropout: 0.5
  l2: 1
  nce_root: 1.2
