# Six server strategies on LEAF's synthetic task, where one client in five is 5 seconds late.
name: stragglers
base:
  data:
    source: {type: leaf_synthetic, users: 100}
    validation_split: 0.1
  train:
    batch_size: 10
    optimizer: {type: sgd, learning_rate: 0.1}
  devices:
    ms_per_example: 1.0
    delays: {type: groups, groups: [{fraction: 0.8, delay_ms: 0}, {fraction: 0.2, delay_ms: 5000}]}
  # A round is one upload to FedAsync and ten to FedAvg, so the budget is work, not rounds.
  stop: {client_epochs: 300}
variants:
  FedAvg: {strategy: FedAvg}
  LiFedAvg: {strategy: {type: LiFedAvg, scheme: I}}
  FedAsync: {strategy: FedAsync}
  BatchedFedAsync: {strategy: BatchedFedAsync}
  FedSemiSync: {strategy: FedSemiSync}
  FedCRDT: {strategy: FedCRDT}
seeds: [0, 1, 2]
baseline: FedAvg
target: {metric: test_accuracy, value: 0.7}
