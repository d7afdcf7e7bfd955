# LEAF's synthetic task, read from its JSON files.
# Get the data: in data/synthetic of https://github.com/TalwalkarLab/leaf, run
#   python main.py -num-tasks 1000 -num-classes 5 -num-dim 60
#   ./preprocess.sh -s niid --sf 1.0 -k 0 -t sample
name: leaf-synthetic
data:
  source: {type: leaf, path: leaf/data/synthetic/data}
model: {type: linear}
train:
  batch_size: 10
  optimizer: {type: sgd, learning_rate: 0.1}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.2}
evaluation: {every: 10}
stop: {rounds: 50}
