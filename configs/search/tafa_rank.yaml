# @package _global_
# Keys that have no effect on the data are passed over.
trials: 20
grace_epochs: 6
search:
  model:
    dim: [128, 256, 512, 1024]
    temperature: [null, 0.1, 0.15, 0.2, 0.27, 0.35]
    popularity: [0.1, 0.35, 0.6, 0.85]
    hidden: [0.15, 0.3, 0.5, 0.7]
    disliked_target: [0, 0.3, 0.7, 1]
    text_dim: [32, 64, 128, 256, 512]
