# The generated reaches that `snn nlb fit` runs without --data.
cells: 64
latents: 12
members: 1
template_members: 1
updates: 400
