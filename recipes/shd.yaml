# snn data shd shd_train.h5 shd_test.h5 --out-dir data/shd
# snn fit --config recipes/shd.yaml
seed_everything: 0
model:
  network: snn.recipes.shd.network
  arguments: {hidden: 128, layers: 2, classes: 20, epochs: 50}
data:
  folder: data/shd
  dataset: shd
  encoder: event_bin
  duration_ms: 1000
  batch_size: 64
  time_shift_ms: 40
  channel_dropout: 0.1
trainer:
  out_dir: runs/shd
  monitor: val_accuracy
