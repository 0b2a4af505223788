"""Authoring a network, compiling it, and storing the result."""

from snn.graph.bundle import Bundle, load_bundle
from snn.graph.compiler import compile
from snn.graph.convolution import Conv2d
from snn.graph.elements import Input, Operation, Parameter, Population, Projection, Signal, SignalLike
from snn.graph.graph import Connections, Graph
from snn.graph.network import Network
from snn.graph.rules import Edges, FixedIndegree, FixedProbability, FixedTotal, OneToOne
from snn.graph.stimuli import Ramp, Sampled, Sinusoid, Step
from snn.graph.weights import Bounds, Constant, LowerClampedNormal, NonNegative, Normal, SignedNormal, Uniform, Zeros

__all__ = [
    "Bounds",
    "Bundle",
    "Connections",
    "Constant",
    "Conv2d",
    "Edges",
    "FixedIndegree",
    "FixedProbability",
    "FixedTotal",
    "Graph",
    "Input",
    "LowerClampedNormal",
    "Network",
    "NonNegative",
    "Normal",
    "OneToOne",
    "Operation",
    "Parameter",
    "Population",
    "Projection",
    "Ramp",
    "Sampled",
    "Signal",
    "SignalLike",
    "SignedNormal",
    "Sinusoid",
    "Step",
    "Uniform",
    "Zeros",
    "compile",
    "load_bundle",
]
