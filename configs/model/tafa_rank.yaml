# @package _global_
# The architecture's defaults are in dist_rec/models/tafa_next/config.py.
lr: 0.006
batch_size: 256
scale_batch: true
epochs: 100
patience: 10  # the average of the weights gains slowly, and for long
averaging: 0.999
valid_sample: 8192
