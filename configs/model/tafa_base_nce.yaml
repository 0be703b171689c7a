# @package _global_
# Section 4.6: BASE with the NCE head.
defaults: [tafa, _self_]
model:
  reviews: false
