# @package _global_
# Keys that have no effect on the data are passed over.
trials: 20
grace_epochs: 6
search:
  model:
    dim: [128, 256, 512]
    temperature: [null, 0.07, 0.1, 0.15, 0.2, 0.27]
    popularity: [0.1, 0.35, 0.6, 0.85]
    hidden: [0.15, 0.3, 0.5, 0.7]
    disliked_target: [0, 0.3, 0.7, 1]
    sequence_dim: [64, 128, 256]
    sequence_temperature: [null, 0.05, 0.07, 0.1, 0.14, 0.2]
    dropout: [null, 0.1, 0.25, 0.4, 0.55]
