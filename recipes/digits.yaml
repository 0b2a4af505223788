# The snapshots are written on first use.
# snn fit --config recipes/digits.yaml
seed_everything: 0
model:
  network: snn.recipes.digits.network
  arguments: {n_e: 128, n_i: 32, epochs: 40}
data:
  folder: data/digits
  dataset: digits
  encoder: rate_poisson
  duration_ms: 100
  max_rate_hz: 1000
  batch_size: 32
  channel_dropout: 0.1
trainer:
  out_dir: runs/digits
  monitor: val_loss  # 144 samples give too coarse an accuracy
