# Handwriting in LEAF's format, a client per writer.
# Get the data: in data/femnist of https://github.com/TalwalkarLab/leaf, run
#   ./preprocess.sh -s niid --sf 0.05 -k 0 -t sample
name: femnist
data:
  source: {type: leaf, path: leaf/data/femnist/data}
model: {type: mlp, hidden: [200]}
train:
  batch_size: 10
  optimizer: {type: sgd, learning_rate: 0.03}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1}
evaluation: {every: 20}
stop: {rounds: 200}
