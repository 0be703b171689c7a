# @package _global_
lr: 0.002
batch_size: 64
epochs: 8
patience: 2
averaging: 0.995
