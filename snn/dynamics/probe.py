"""Runs a model's step once, to learn what it reads and what it emits, so that its author declares neither."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn.dynamics.base import Values
from snn.dynamics.neuron import Drive, Neuron
from snn.dynamics.synapses import Synapse
from snn.errors import SnnError


@dataclass(frozen=True)
class Behaviour:
    """A model's state variables, everything that its step returns, and the parts of the drive that it reads."""

    states: tuple[str, ...]
    signals: tuple[str, ...]
    reads: frozenset[str]


def probe(model: Neuron | Synapse) -> Behaviour:
    """What `model` does. Raises if its step does not return what the simulation needs."""
    one = torch.ones(1, 1, dtype=torch.float64)
    c = Values(dt=one[0, 0], **{name: value.mean() for name, value in model.tensors(1.0).items()})
    start = model.initial(c)
    state = Values(**{name: one * value for name, value in start.items()})
    drive = Drive(dict.fromkeys(Drive.PARTS, one), one)
    name = type(model).__name__
    new: Any
    if isinstance(model, Neuron):
        if "voltage" not in start:
            raise SnnError(f"{name}.initial must return a 'voltage', got {sorted(start)}")
        new, needed = model.step(state, drive, c, torch.ones_like), [*start]
    else:
        if model.output not in ("current", "conductance", "jump"):
            raise SnnError(f"{name}.output: expected 'current', 'conductance' or 'jump', got {model.output!r}")
        new, needed = model.step(state, one, one, c), [*start, model.output]
    if not isinstance(new, Mapping) or not all(isinstance(value, Tensor) for value in new.values()):
        raise SnnError(f"{name}.step must return a dict of tensors, got {new!r}")
    if missing := [key for key in needed if key not in new]:
        raise SnnError(f"{name}.step returns no {missing[0]!r}; it must return {', '.join(dict.fromkeys(needed))}")
    return Behaviour(tuple(start), tuple(new), frozenset(drive.read))
