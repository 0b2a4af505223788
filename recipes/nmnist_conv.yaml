# snn data nmnist Train.zip Test.zip --out-dir data/nmnist
# snn fit --config recipes/nmnist_conv.yaml
seed_everything: 0
model:
  network: snn.recipes.nmnist_conv.network
  arguments: {channels: [16, 32], epochs: 30}
data:
  folder: data/nmnist
  dataset: nmnist
  encoder: event_count
  duration_ms: 320
  batch_size: 16
  time_shift_ms: 20
  channel_dropout: 0.5
trainer:
  out_dir: runs/nmnist_conv
  monitor: val_accuracy
