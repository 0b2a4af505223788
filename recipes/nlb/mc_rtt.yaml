# A starting point, not tuned on this dataset: mc_maze_small.yaml with no clock or templates,
# as its trials are not aligned to an event.
clock: 0
template_members: 0
updates: 4000
weight_decay: 0.2
smooth_ms: 20
mask: 0.3
dropout: 0.2
members: 6
lr: 0.02
batch_size: 24
