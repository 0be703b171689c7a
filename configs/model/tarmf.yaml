# @package _global_
lr: 0.01
batch_size: 100
epochs: 50
patience: 4
averaging: 0.95
