# snn data nmnist Train.zip Test.zip --out-dir data/nmnist
# snn fit --config recipes/nmnist.yaml
seed_everything: 0
model:
  network: snn.recipes.nmnist.network
  arguments: {hidden: 256, epochs: 40}
data:
  folder: data/nmnist
  dataset: nmnist
  encoder: event_bin
  duration_ms: 320
  batch_size: 32
  time_shift_ms: 20
  channel_dropout: 0.5
trainer:
  out_dir: runs/nmnist
  monitor: val_accuracy
