"""Starts some samples of a stream afresh, while the others go on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.model.state import State
from snn.model.wishes import Wishes


def reset_model_state(model: Any, state: State, samples: Any) -> State:
    """What `Model.reset_state` returns."""
    if check_is_state(state).signature != model._signature:
        raise SnnError("the state belongs to another network: its dt, neurons, synapses, sizes or delays differ")
    graph, like = model.bundle.graph, model._working()
    # Recording a projection that shares its synapse adds variables, so this plan has all that any state can have.
    plan = model._planner.plan(Wishes(record="full"), fused=False)
    constants = {name: model.constant(name) for name, declared in graph.parameters.items() if declared.is_constant}
    learned = plan.learned(constants | model._annealed(like))
    start: dict[Any, Tensor] = {}
    for name, group in plan.program.groups.items():
        rows = plan.start(name, learned, like.device, like.dtype)
        rows = rows.unflatten(-1, graph.populations[name].cell_shape) if name in graph.populations else rows
        start |= zip(group.states, rows, strict=True)
    start |= {k.weight: model._bounded(k.weight) for k in graph.plastic.values()}
    return reset_samples(state, start, samples)


def check_is_state(state: Any) -> State:
    if not isinstance(state, State):
        raise SnnError(f"reset_state(state, samples): expected an earlier call's state, got {type(state).__name__}")
    return state


def reset_samples(state: State, start: Mapping[Any, Tensor], samples: Any) -> State:
    """`state`, in which these samples have the variables of `start`, and no spikes on their way along a delay."""
    if not state:
        return state
    example = next(iter(state.values()))
    chosen = _as_mask(samples, len(example)).to(example.device)

    def mixed(fresh: Tensor | float, old: Tensor, batch_axis: int) -> Tensor:
        # Unlike a product with zero, `where` also clears a NaN, and passes no gradient to what it leaves out.
        return torch.where(chosen.view(-1, *[1] * (old.dim() - batch_axis - 1)), fresh, old)

    variables = {name: mixed(start[name].to(old), old, 0) for name, old in state.items()}
    return replace(state, variables=variables, history={name: mixed(0.0, x, 1) for name, x in state.history.items()})


def _as_mask(samples: Any, batch: int) -> Tensor:
    expected = f"reset_state: expected a list of sample indices, or {batch} booleans"
    try:
        given = torch.as_tensor(samples)
    except (TypeError, ValueError, RuntimeError):
        raise SnnError(f"{expected}, got {samples!r}") from None
    if given.dtype == torch.bool and given.shape == (batch,):
        return given
    # Zeros and ones in uint8 or in floats could be meant either way.
    if given.dim() > 1 or (given.numel() and given.dtype not in (torch.int32, torch.int64)):
        raise SnnError(f"{expected}, got {given.dtype} of shape {tuple(given.shape)}")
    indices = given.flatten().tolist()
    if outside := [index for index in indices if not -batch <= index < batch]:
        raise SnnError(f"reset_state: the state has {batch} samples, so there is no sample {outside[0]}")
    if len({index % batch for index in indices}) < len(indices):
        raise SnnError(f"{expected}, got indices that repeat; if they are flags, pass them as booleans")
    mask = torch.zeros(batch, dtype=torch.bool, device="cpu")
    mask[indices] = True
    return mask
