# No server: twenty peers on a ring, each averaging with its two neighbours.
name: ring
data:
  source: {type: leaf_synthetic, users: 100}
  partition: {type: dirichlet, clients: 20, alpha: 0.5}
train:
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: Decentralized, topology: ring}
devices: {bandwidth: {down_mbps: 50, up_mbps: 10}}
evaluation: {every: 5}
stop: {rounds: 50}
