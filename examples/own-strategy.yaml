# A strategy of your own, from the file beside this one.
name: own-strategy
data:
  source: {type: leaf_synthetic, users: 100}
strategy:
  type: python
  factory: doubting:Doubting
  args: {concurrency: 20, doubt: 0.2}
devices:
  delays: {type: lognormal, sigma: 1.0}
evaluation: {every: 10}
stop: {rounds: 50}
