# snn data shd shd_train.h5 shd_test.h5 --out-dir data/shd
# snn fit --config recipes/shd.yaml
seed_everything: 0
model:
  network: snn.recipes.shd.network
  arguments: {hidden: 256, layers: 2, classes: 20, epochs: 150}
data:
  folder: data/shd
  dataset: shd
  encoder: event_count
  duration_ms: 1500 # The words, and time for the delays to bring them to the output.
  batch_size: 256
trainer:
  out_dir: runs/shd
  monitor: val_accuracy
