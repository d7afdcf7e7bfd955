# Read anew at every firing of the `nightly` deployment, which runs the cells that have not ended.
name: nightly
base:
  data:
    source: {type: leaf_synthetic, users: 100}
  devices:
    delays: {type: lognormal}
  stop: {client_epochs: 500}
variants:
  FedAvg: {strategy: FedAvg}
  FedBuff: {strategy: FedBuff}
seeds: [0, 1]
baseline: FedAvg
# Under a work pool the hour is prefect.yaml's. Each firing adds a seed.
schedule: {cron: "0 2 * * *", fresh_seeds: 1}
