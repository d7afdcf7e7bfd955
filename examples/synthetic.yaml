# FedAvg on LEAF's synthetic task, which is generated and needs no download.
name: synthetic
seed: 0
data:
  source: {type: leaf_synthetic, users: 1000}
model: {type: mlp, hidden: [64]}
train:
  epochs: 1
  batch_size: 10
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
stop: {rounds: 100}
