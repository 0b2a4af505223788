"""Train a network with Lightning. Names load on first use, so that writing a recipe imports no Lightning."""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snn.dynamics import ArcTan, Boxcar, FastSigmoid, Triangle
    from snn.graph.recipe import *  # noqa: F403
    from snn.training.data import SnapshotData, SnapshotFolder
    from snn.training.guard import NonFiniteError
    from snn.training.module import SpikingModule
    from snn.training.request import TrainOptions, TrainResult, train
    from snn.training.trainer import Trainer

_HOMES = {
    "snn.graph.recipe": (
        "Activity",
        "AdamW",
        "CosineSchedule",
        "CrossEntropy",
        "DelaySmoothing",
        "MeanSquaredError",
        "Objective",
        "OneCycleSchedule",
        "ParameterGroup",
        "PoissonLikelihood",
        "RateTarget",
        "Regularizer",
        "SlopeAnnealing",
        "SpikeBudgetPenalty",
        "StepSchedule",
        "StopGradient",
        "TrainSpec",
        "UpperRatePenalty",
    ),
    "snn.dynamics": ("ArcTan", "Boxcar", "FastSigmoid", "Triangle"),
    "snn.training.data": ("SnapshotData", "SnapshotFolder"),
    "snn.training.guard": ("NonFiniteError",),
    "snn.training.module": ("SpikingModule",),
    "snn.training.request": ("TrainOptions", "TrainResult", "train"),
    "snn.training.trainer": ("Trainer",),
}
if not TYPE_CHECKING:  # a type checker reads the imports above, and cannot evaluate this
    __all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'snn.training' has no attribute {name!r}")


def __dir__() -> list[str]:
    return globals()["__all__"]
