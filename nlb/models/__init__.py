"""The models that turn held-in spikes into rates."""
