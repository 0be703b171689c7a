# @package _global_
scheduler: none
search:
  model:
    neighbours: [10, 25, 50, 100, 200]
    weight: [0.1, 0.25, 0.5, 1, 2, 4]
    sharpness: [0.5, 1, 2]
    recency: [0, 0.5, 1, 2, 4]
    idf_power: [0.75, 1, 1.5]
