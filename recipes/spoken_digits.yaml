# snn data spoken_digits spoken_digits.zip --out-dir data/spoken_digits
# snn fit --config recipes/spoken_digits.yaml
seed_everything: 0
model:
  network: snn.recipes.spoken_digits.network
  arguments: {hidden: [128, 128], longest_delay_ms: 120, learn_delays: true, epochs: 50}
data:
  folder: data/spoken_digits
  dataset: spoken_digits
  encoder: continuous
  mask_key: valid
  batch_size: 32
trainer:
  out_dir: runs/spoken_digits
  monitor: val_loss # A few hundred validation samples give too coarse an accuracy to choose an epoch by.
