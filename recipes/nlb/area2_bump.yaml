# A starting point, not tuned on this dataset: mc_maze_small.yaml with finer steps for the response to the bump.
step_ms: 10
latents: 24
smooth_ms: 15
updates: 2000
weight_decay: 0.3
mask: 0.3
dropout: 0.3
members: 6
template_members: 3
lr: 0.02
batch_size: 24
