# @package _global_
# The training settings of the authors' code. It also takes GloVe's 300 dimensions: give them with vectors=.
lr: 0.0001
epochs: 200
patience: null
batch_size: 100
averaging: 0
split_by: paper
hide: train_positives
refit: false
model:
  lstm_dim: 64
  l2: 1
