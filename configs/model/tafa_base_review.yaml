# @package _global_
# Section 4.6: BASE with the review encoder, concatenated.
defaults: [tafa, _self_]
model:
  nce: false
  fusion: false
