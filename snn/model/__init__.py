"""Running a bundle: the module, its state, and interventions."""

from snn.model.gradients import value_and_grad
from snn.model.interventions import AddPoissonSpikes, DropSpikes, FreezeWeights, ScaleProjection
from snn.model.module import Model
from snn.model.run import Run
from snn.model.spike_times import SpikeTimes
from snn.model.state import State, load_runtime_state, save_runtime_state
from snn.model.weight_samples import WeightSamples

__all__ = [
    "AddPoissonSpikes",
    "DropSpikes",
    "FreezeWeights",
    "Model",
    "Run",
    "ScaleProjection",
    "SpikeTimes",
    "State",
    "WeightSamples",
    "load_runtime_state",
    "save_runtime_state",
    "value_and_grad",
]
