# @package _global_
grace_epochs: 10
search:
  model:
    dim: [50, 100, 200, 500]
    l2: [1.0e-7, 1.0e-6, 1.0e-5, 1.0e-4, 1.0e-3, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 10000]
    confidence: [2, 3, 5, 10, 15, 20]
