# @package _global_
scheduler: none
search:
  model:
    decay: [0.7, 0.9, 0.95, 0.97, 0.99, 1]
    popularity: [0.1, 3, 6, 10, 15, 25]
    half_life: [0.005, 0.01, 0.02, 0.05, 0.2, 1]
    other_events: [0.02, 0.1, 0.35, 1]
