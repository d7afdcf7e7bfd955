# Accuracy against ε on LEAF's synthetic task: for each of 1,000 devices, and for each example in four silos.
name: privacy
base:
  data:
    source: {type: leaf_synthetic, users: 1000}
  strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
  stop: {rounds: 30}
variants:
  devices: {}
  private devices:
    privacy: {type: central, clipping_radius: 1.0, target_epsilon: 1.0}
    grid: &budgets
      privacy.target_epsilon: [0.25, 1.0, 4.0]
  silos: &silos
    data: {source: {users: 50}, partition: {type: iid, clients: 4}}
    strategy: {fraction_of_clients_per_round: 1.0}
    train: {batch_size: 128, optimizer: {learning_rate: 0.5}}
  private silos:
    <<: *silos
    privacy: {type: example, clipping_radius: 1.0, target_epsilon: 1.0}
    grid: *budgets
seeds: [0, 1, 2]
