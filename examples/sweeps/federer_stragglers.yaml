# federer's own grid: four strategies train the 2NN on MNIST, while one client in five is 5 seconds late.
name: federer-stragglers
base:
  data:
    source: {type: mnist}
    partition: {type: iid, clients: 100}
  model: {type: mlp, hidden: [200, 200]}
  train:
    epochs: 1
    batch_size: 10
    optimizer: {type: sgd, learning_rate: 0.1}
  devices:
    ms_per_example: 1.0
    delays: {type: groups, groups: [{fraction: 0.8, delay_ms: 0}, {fraction: 0.2, delay_ms: 5000}]}
  # A total of local epochs compares across strategies, where rounds do not.
  stop: {client_epochs: 1500, target: {metric: test_accuracy, value: 0.95}}
variants:
  FedAvg:
    strategy: {type: FedAvg}
    grid: {strategy.fraction_of_clients_per_round: [0.1, 0.2]}
  FedAsync:
    strategy: {type: FedAsync, epoch_delay_ms: 100, staleness: {type: polynomial, a: 0.5}}
    grid: {strategy.alpha: [0.6, 0.8]}
  FedSemiSync:
    strategy: {type: FedSemiSync, number_clients_per_round: 10, round_end_fraction: 0.5, alpha: 0.25}
    grid: {strategy.a: [0.3, 0.5]}
  FedCRDT:
    strategy: {type: FedCRDT, number_clients_per_round: 10, round_end_fraction: 0.5, alpha: 0.25}
    grid: {strategy.a: [0.3, 0.5]}
seeds: [0, 1, 2]
# The test rows stop these runs, so no best setting is chosen, and the baseline is named.
baseline: FedAvg fraction_of_clients_per_round=0.1
