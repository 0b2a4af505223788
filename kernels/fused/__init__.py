"""What the two fused backends share: the order of work, chunks of time, and the autograd node."""
