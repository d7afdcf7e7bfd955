# Accuracy against ε on LEAF's synthetic task, where ε protects a whole client or one example.
name: privacy
base:
  data:
    source: {type: leaf_synthetic, users: 1000}
  strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
  stop: {rounds: 30}
variants:
  no privacy: {}
  central:
    privacy: {type: central, clipping_radius: 1.0, target_epsilon: 1.0}
    grid:
      privacy.target_epsilon: [0.5, 1.0, 2.0, 8.0]
  example:
    privacy: {type: example, clipping_radius: 1.0, target_epsilon: 1.0}
    grid:
      privacy.target_epsilon: [0.5, 1.0, 2.0, 8.0]
seeds: [0, 1, 2]
baseline: no privacy
