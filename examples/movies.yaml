# Film ratings, a client per user: Wide & Deep on a parameter server of two shards.
# Get the data: snapshots/100K/ratings.dat from https://github.com/sidooms/MovieTweetings
# By Dooms, De Pessemier and Martens; MIT licence.
name: movies
data:
  source: {type: interactions, path: ratings.dat}
model: {type: wide_and_deep, embedding: 8, hidden: [32]}
train:
  batch_size: 32
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.05}
server:
  shards: 2
  groups:
    # A row's update is divided by the whole round's weight, so FTRL's thresholds are small.
    wide:
      optimizer: {type: ftrl, learning_rate: 0.6, l1: 1.0e-5, initial_accumulator: 1.0e-6}
    deep:
      optimizer: {type: lazy_adam, learning_rate: 0.01}
evaluation: {every: 5}
stop: {rounds: 40}
