# Tunes two strategies on a schedule, with a fresh seed every night. Serve it with `fedloom up nightly.yaml`.
name: nightly
base:
  data:
    source: {type: leaf_synthetic, users: 100}
    partition: {type: dirichlet, clients: 100, alpha: 1.0}
    validation_split: 0.1
    seed: 0  # one split for all seeds, so that the best can be chosen on its validation rows
  devices:
    delays: {type: lognormal}
    dropout_rate: 0.1
  stop: {client_epochs: 500}
variants:
  FedAvg:
    strategy: FedAvg
  FedBuff:
    strategy: FedBuff
    grid:
      strategy.buffer_size: [2, 5]
grid:
  train.optimizer.learning_rate: [0.03, 0.1]
seeds: [0, 1]
baseline: FedAvg
target: {metric: test_accuracy, value: 0.8}
schedule: {cron: "0 2 * * *", timezone: Europe/Zurich, fresh_seeds: 1}
