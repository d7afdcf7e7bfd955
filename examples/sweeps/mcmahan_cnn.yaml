# McMahan et al. 2017: rounds until the CNN reaches 99% on MNIST, with IID clients and five local epochs.
name: mcmahan-cnn
base:
  data:
    source: {type: mnist}
    partition: {type: iid, clients: 100}
  model: {type: cnn}
  train:
    epochs: 5
    batch_size: 10
    optimizer: {type: sgd, learning_rate: 0.2}
  strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
  stop: {rounds: 40, target: {metric: test_accuracy, value: 0.99}}
seeds: [0]
