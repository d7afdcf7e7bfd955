# Photographs of flowers, a folder per class, dealt to two clients.
# Get the data: unpack https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz
# The photographers are credited in its LICENSE.txt; CC BY 2.0.
name: flowers
data:
  source: {type: image, path: flower_photos, height: 16, width: 16}
  partition: {type: iid, clients: 2}
model: {type: cnn}
train:
  batch_size: 10
  optimizer: {type: adam, learning_rate: 0.001}
  keep_state: true
strategy: {type: FedAvg, fraction_of_clients_per_round: 1.0}
evaluation: {every: 5}
stop: {rounds: 20}
