# Six server strategies, untuned, on LEAF's synthetic task, where one client in five is 5 seconds late.
name: stragglers
base:
  data:
    source: {type: leaf_synthetic, users: 100}
    partition: {type: iid, clients: 100}  # `natural` keeps LEAF's own users, who differ widely
    validation_split: 0.1
    seed: 0  # one split for all seeds
  train:
    optimizer: {type: sgd, learning_rate: 0.02}
  devices:
    ms_per_example: 10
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
target: {metric: test_accuracy, value: 0.8}
