# @package _global_
lr: 0.003
batch_size: 100
epochs: 100
patience: 6
averaging: 0.99
