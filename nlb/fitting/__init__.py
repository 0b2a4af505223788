"""Training an ensemble of spiking rate models, and the folder that keeps it."""
