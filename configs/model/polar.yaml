# @package _global_
# The architecture's defaults are in dist_rec/models/polar/config.py.
lr: 0.002
batch_size: 32
epochs: 8
patience: 2
averaging: 0.995
