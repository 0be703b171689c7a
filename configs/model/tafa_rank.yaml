# @package _global_
# tafa_next's vectors alone, without its transformer, ratings, catalogue and second stage.
defaults: [tafa_next, _self_]
epochs: 100
patience: 10  # the average of the weights gains slowly, and for long
model:
  times: false
  ratings: false
  catalogue: false
  cold_items: false
  rerank: false
