# Next-character prediction on Tiny Shakespeare, a client per speaker.
# The text (1 MB) is downloaded from https://github.com/karpathy/char-rnn.
name: shakespeare
data:
  source: {type: shakespeare}
  test_split: 0.05
# Small enough for a laptop. Without the three sizes it is LEAF's model.
model: {type: char_lstm, embedding: 16, hidden: 64, layers: 1}
train:
  batch_size: 32
  optimizer: {type: adam, learning_rate: 0.01}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.02}
evaluation: {every: 5}
stop: {rounds: 15}
