# A starting point, not tuned on this dataset: mc_maze_small.yaml with the size and length for 1,700 trials.
cells: 256
members: 4
template_members: 1
updates: 5000
batch_size: 48
lr: 0.01
weight_decay: 0.15
smooth_ms: 20
mask: 0.3
dropout: 0.2
