# @package _global_
scheduler: none
search:
  model:
    decay: [0.9, 0.95, 0.97, 0.99]
    half_life: [0.02, 0.05, 0.1, 0.5]
    neighbours: [100, 300, 1000]
    neighbour_weight: [5, 10, 20, 30, 50]
    other_events: [0.02, 0.1, 0.35, 1]
