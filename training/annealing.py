"""Sets a model's delay smoothing and surrogate slope for the length of one batch."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from snn.graph.recipe import TrainSpec
from snn.model import Model
from snn.units import ms


def annealed(model: Model, recipe: TrainSpec, update: int, per_epoch: int) -> AbstractContextManager[None]:
    """Within the block, the model has the recipe's values for this update."""
    terms = {"delay_smoothing": recipe.delay_smoothing, "slope_factor": recipe.slope_annealing}
    return _with_values(model, {name: term.at(update, per_epoch) for name, term in terms.items() if term})


def unsmoothed(model: Model) -> AbstractContextManager[None]:
    """Only training smooths delays, so that every score is that of the network which a checkpoint holds."""
    return _with_values(model, {"delay_smoothing": 0 * ms} if model.bundle.graph.learned_delays else {})


@contextmanager
def _with_values(model: Model, values: Mapping[str, Any]) -> Iterator[None]:
    own = {name: getattr(model, name) for name in values}
    try:
        for name, value in values.items():
            setattr(model, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(model, name, value)
