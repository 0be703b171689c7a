# @package _global_
# The paper's sizes for titles with abstracts, its protocol, and none of the additions to its training.
vector_dim: 256
averaging: 0
scope: candidates
refit: false
model:
  terms: 64
  swap: false
  near_negatives: 0
