# @package _global_
# The architecture's defaults are in dist_rec/models/tafa_next/config.py.
lr: 0.006
batch_size: 256
scale_batch: true
epochs: 28  # later ones gain little that the re-ranker does not
patience: 0  # it grows with the run
averaging: 0.999
valid_sample: 8192
