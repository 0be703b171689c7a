# @package _global_
# The paper's sensitivity analysis. polar_loc searches only alpha, and polar_glo only beta.
grace_epochs: 1
search:
  model:
    alpha: [0, 0.25, 0.5, 1, 2, 4]
    beta: [0, 0.125, 0.1875, 0.25, 0.5, 1]
