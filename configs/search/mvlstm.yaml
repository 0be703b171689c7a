# @package _global_
grace_epochs: 1
search:
  lr: [0.0003, 0.001, 0.002, 0.005, 0.01]
  model:
    dim: [25, 50, 100]
    top_k: [10, 30, 64]
