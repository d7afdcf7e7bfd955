# FedBuff with server momentum, on devices of log-normal speed that sometimes drop out.
name: fedbuff
data:
  source: {type: leaf_synthetic, users: 1000}
model: {type: mlp, hidden: [64]}
train:
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: FedBuff, concurrency: 50, buffer_size: 10, staleness: {type: polynomial, a: 0.5}}
devices:
  delays: {type: lognormal, sigma: 1.0, median_delay_ms: 500}
  dropout_rate: 0.1
server: {optimizer: {type: momentum, momentum: 0.5}}
evaluation: {every: 10}
stop: {rounds: 300}
