# @package _global_
# The architecture's defaults are in dist_rec/models/tafa/config.py.
lr: 0.001
batch_size: 100
epochs: 100
patience: 8
averaging: 0.995
