# McMahan's 2NN on MNIST, with 100 IID clients, until it reaches 97%.
# MNIST is downloaded once. To read a copy instead: --set data.source.path=FOLDER
name: mnist-fedavg
seed: 0
data:
  source: {type: mnist}
  partition: {type: iid, clients: 100}
model: {type: mlp, hidden: [200, 200]}
train:
  epochs: 1
  batch_size: 10
  optimizer: {type: sgd, learning_rate: 0.1}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
stop: {rounds: 100, target: {metric: test_accuracy, value: 0.97}}
