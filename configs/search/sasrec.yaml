# @package _global_
trials: 20
grace_epochs: 10
search:
  lr: [0.0005, 0.001, 0.002, 0.004]
  model:
    dim: [64, 128, 256]
    layers: [1, 2, 3]
    length: [20, 50, 100, 200]
    dropout: [0.1, 0.2, 0.35, 0.5, 0.65]
    negatives: [256, 1024, 4096]
