# @package _global_
# TAFA as the paper's text has it, where that differs from the authors' code, under the paper's protocol.
split_by: paper
hide: train_positives
refit: false
model:
  layers: 2
  nce_target: paper
  fusion_value: paper
  loss: paper
