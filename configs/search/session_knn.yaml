# @package _global_
scheduler: none
search:
  model:
    decay: [0.5, 0.7, 0.8, 0.95]
    half_life: [0.1, 0.5, 2]
    own_weight: [0.03, 0.3, 1, 3, 10]
    latest: [0.1, 0.6, 1]
    neighbours: [100, 500, 1500]
    vote_decay: [0.5, 0.75, 0.9]
    backwards: [0.2, 0.7, 1]
    second_hop: [0, 0.5, 1]
    other_events: [0.1, 0.35, 1]
