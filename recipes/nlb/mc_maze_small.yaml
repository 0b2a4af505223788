# Chosen by cross-validation within the 75 training trials. These are also the defaults of snn.nlb.Settings.
step_ms: 20
cells: 128
latents: 40
clock: 12
smooth_ms: 40
members: 6
template_members: 3
updates: 800
batch_size: 24
lr: 0.02
weight_decay: 0.7
mask: 0.5
dropout: 0.5
