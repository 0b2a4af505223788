# snn data nmnist Train.zip Test.zip --out-dir data/nmnist
# snn fit --config recipes/nmnist.yaml
seed_everything: 0
model:
  network: snn.recipes.nmnist.network
  arguments: {hidden: 256, epochs: 30}
data:
  folder: data/nmnist
  dataset: nmnist
  encoder: event_bin
  duration_ms: 320
  batch_size: 32
  channel_dropout: 0.2
trainer:
  out_dir: runs/nmnist
  monitor: val_accuracy
