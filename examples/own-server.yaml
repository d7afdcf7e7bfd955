# A strategy of your own that trains on the server, from the file beside this one.
name: own-server
data:
  source: {type: leaf_synthetic, users: 100}
  server: {examples: 200}
model: {type: mlp, hidden: [32]}
strategy:
  type: python
  factory: my_servers:FedLAW
  fraction_of_clients_per_round: 0.2
  train: {batch_size: 50}
stop: {rounds: 20}
