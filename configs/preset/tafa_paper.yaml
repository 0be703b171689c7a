# @package _global_
# TAFA as the paper's text has it, where that differs from the authors' code.
model:
  layers: 2
  nce_target: paper
  fusion_value: paper
  loss: paper
