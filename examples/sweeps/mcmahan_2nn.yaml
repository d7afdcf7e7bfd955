# McMahan et al. 2017: rounds until the 2NN reaches 97% on MNIST, with batches of 10 and with full batches.
name: mcmahan-2nn
base:
  data:
    source: {type: mnist}
    partition: {type: iid, clients: 100}
  model: {type: mlp, hidden: [200, 200]}
  train:
    epochs: 1
    batch_size: 10
    optimizer: {type: sgd, learning_rate: 0.1}
  strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
  stop: {rounds: 2000, target: {metric: test_accuracy, value: 0.97}}
variants:
  IID: {}
  non-IID:
    data.partition: &two_digits {type: label_shards, clients: 100, shards_per_client: 2}
  IID, full batch:
    train: &full_batch {batch_size: full, optimizer: {learning_rate: 0.4}}
  non-IID, full batch:
    data.partition: *two_digits
    train: *full_batch
seeds: [0, 1, 2]
baseline: IID
