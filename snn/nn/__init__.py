"""Spiking layers for any PyTorch model. They take and return (time, batch, ...), and keep no state between calls."""

from snn.nn.neurons import Neurons, Recurrent
from snn.nn.over_time import OverTime

__all__ = ["Neurons", "OverTime", "Recurrent"]
