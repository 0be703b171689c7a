# @package _global_
# The paper's sizes for abstracts alone.
defaults: [polar_paper, _self_]
article_text: abstract
model:
  terms: 96
