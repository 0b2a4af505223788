# A starting point, not tuned on this dataset: mc_maze_small.yaml with a longer clock and no templates,
# as its trials are jittered and differ in length.
latents: 24
clock: 16
template_members: 0
updates: 4000
weight_decay: 0.2
mask: 0.3
dropout: 0.2
members: 6
lr: 0.02
batch_size: 24
