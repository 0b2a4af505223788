"""Running a bundle: the module, its state, and interventions."""

from snn.model.gradients import value_and_grad
from snn.model.interventions import AddPoissonSpikes, DropSpikes, ScaleProjection
from snn.model.module import Model, Run
from snn.model.spike_times import SpikeTimes
from snn.model.state import State, load_runtime_state, save_runtime_state

__all__ = [
    "AddPoissonSpikes",
    "DropSpikes",
    "Model",
    "Run",
    "ScaleProjection",
    "SpikeTimes",
    "State",
    "load_runtime_state",
    "save_runtime_state",
    "value_and_grad",
]
