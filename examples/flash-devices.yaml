# FedBuff on phones whose speed and bandwidth follow FLASH's measurements.
# Make the trace first, from a copy of https://github.com/PKU-Chengxu/FLASH:
#   python flash_trace.py FLASH/models/speed_distri.json
name: flash-devices
data:
  source: {type: leaf_synthetic, users: 1000}
model: {type: mlp, hidden: [64]}
train:
  optimizer: {type: sgd, learning_rate: 0.05}
strategy: {type: FedBuff, concurrency: 50, buffer_size: 10}
devices:
  delays: {type: trace, path: flash-devices.csv}
  dropout_rate: 0.1
evaluation: {every_s: 30}
stop: {sim_time_s: 600}
