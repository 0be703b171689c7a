# @package _global_
lr: 0.002
batch_size: 256
epochs: 200
patience: 10
averaging: 0.999
valid_sample: 8192
