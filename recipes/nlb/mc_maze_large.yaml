# A starting point, not tuned on this dataset: mc_maze_small.yaml with more updates and less regularisation.
updates: 2500
weight_decay: 0.25
smooth_ms: 30
dropout: 0.3
members: 6
template_members: 3
lr: 0.02
batch_size: 24
