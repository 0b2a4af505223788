# snn data mnist MNIST_FOLDER_OR_CSV --out-dir data/mnist
# snn fit --config recipes/mnist.yaml
seed_everything: 0
model:
  network: snn.recipes.mnist.network
  arguments: {hidden: 512, epochs: 30}
data:
  folder: data/mnist
  dataset: mnist
  encoder: rate_poisson
  duration_ms: 100
  max_rate_hz: 100
  batch_size: 128
  channel_dropout: 0.2
trainer:
  out_dir: runs/mnist
  monitor: val_accuracy
