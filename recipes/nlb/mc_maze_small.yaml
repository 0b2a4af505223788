# Chosen by cross-validation within the 75 training trials. These are also the defaults of snn.nlb.Settings.
step_ms: 20
cells: 160
latents: 40
clock: 12
smooth_ms: 40
members: 3
template_members: 5
updates: 450
batch_size: 16
lr: 0.03
weight_decay: 0.5
mask: 0.5
dropout: 0.5
