# @package _global_
lr: 0.01
batch_size: 200
epochs: 100
patience: 8
averaging: 0.95
