"""Pictures of activity, training and circuits. Each function takes `ax=` and returns the Matplotlib Axes it drew on."""

from snn.plot.activity import population_rate, raster, spectrum, voltage
from snn.plot.diagram import circuit
from snn.plot.learning import confusion_matrix, learning_curves
from snn.plot.signals import peak_frequency, rate_spectrum
from snn.plot.weights import weight_course, weight_histogram

__all__ = [
    "circuit",
    "confusion_matrix",
    "learning_curves",
    "peak_frequency",
    "population_rate",
    "raster",
    "rate_spectrum",
    "spectrum",
    "voltage",
    "weight_course",
    "weight_histogram",
]
