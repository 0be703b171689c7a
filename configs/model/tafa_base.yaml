# @package _global_
# Section 4.6: the preference encoder and the MSE head alone.
defaults: [tafa, _self_]
model:
  reviews: false
  nce: false
