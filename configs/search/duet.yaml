# @package _global_
grace_epochs: 1
search:
  lr: [0.0003, 0.001, 0.002, 0.005, 0.01]
  model:
    dim: [32, 64, 128, 300]
    dropout: [0, 0.2, 0.4]
