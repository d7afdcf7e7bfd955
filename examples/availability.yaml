# FedAvg with a deadline, on devices that are available only at night, each in its own time zone.
name: availability
data:
  source: {type: leaf_synthetic, users: 120}
train:
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: FedAvg, fraction_of_clients_per_round: 0.1, over_selection: 1.3, deadline_ms: 1200000, min_participants: 5}
devices:
  delays: {type: trace, path: availability.csv, repeat_s: 86400}
  dropout_rate: 0.05
evaluation: {every_s: 3600}
stop: {sim_time_s: 172800}
