"""Neurons, synapses, surrogates and plasticity. Each is a dataclass of constants, with its steps in plain PyTorch."""

from snn.dynamics.adaptive import ALIF, AdEx, AdLIF, Izhikevich
from snn.dynamics.constants import Learnable, constant
from snn.dynamics.lif import COBA_LIF, CUBA_LIF, LIF, LeakyIntegrator
from snn.dynamics.neuron import Drive, Neuron, Scale
from snn.dynamics.plasticity import STDP, InhibitorySTDP, Plasticity
from snn.dynamics.short_term import TsodyksMarkram
from snn.dynamics.surrogates import ArcTan, Boxcar, FastSigmoid, Surrogate, Triangle
from snn.dynamics.synapses import (
    AMPA,
    GABA,
    NMDA,
    Delta,
    Direct,
    DoubleExponential,
    DoubleExponentialCurrent,
    ExponentialCurrent,
    Impulse,
    Synapse,
)
from snn.dynamics.unitless import IF, Leaky

__all__ = [
    "ALIF",
    "AMPA",
    "COBA_LIF",
    "CUBA_LIF",
    "GABA",
    "IF",
    "LIF",
    "NMDA",
    "STDP",
    "AdEx",
    "AdLIF",
    "ArcTan",
    "Boxcar",
    "Delta",
    "Direct",
    "DoubleExponential",
    "DoubleExponentialCurrent",
    "Drive",
    "ExponentialCurrent",
    "FastSigmoid",
    "Impulse",
    "InhibitorySTDP",
    "Izhikevich",
    "Leaky",
    "LeakyIntegrator",
    "Learnable",
    "Neuron",
    "Plasticity",
    "Scale",
    "Surrogate",
    "Synapse",
    "Triangle",
    "TsodyksMarkram",
    "constant",
]
