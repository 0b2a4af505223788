"""Check one binding against its graph input, giving a compact value and its row of the protocol."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from snn.errors import SnnError
from snn.graph import Graph
from snn.inputs import checks
from snn.inputs.bindings import DenseArrayBinding, EventStreamBinding, PoissonInputBinding
from snn.inputs.draws import RATE_CHOICE, uniforms
from snn.inputs.protocol import binding_source, input_row
from snn.inputs.streams import EventStream, PoissonStream, Value, in_shape
from snn.storage import check_size

_USE_BACKGROUND = "; for true Poisson counts at any rate, give the cells a background with net.poisson"


class Bound(NamedTuple):
    value: Value
    row: dict[str, Any]


def _named(binding: DenseArrayBinding | EventStreamBinding) -> tuple[str, dict[str, Any]]:
    what = f"input {binding.input_id!r}"
    source = binding_source(what, binding.source)
    return f"{what} (from {source['path']})" if "path" in source else what, source


def bind_dense(graph: Graph, binding: DenseArrayBinding) -> Bound:
    declared, (what, source) = graph.inputs[binding.input_id], _named(binding)
    array = checks.as_array(what, binding.value)
    shape, features = array.shape, tuple(declared.shape[2:])
    if array.ndim == len(declared.shape) - 1:
        array = array[:, None]
    if array.ndim != len(declared.shape) or array.shape[2:] != features:
        misplaced = len(features) == 1 and features[0] in shape[:-1]
        hint = "; the axes look out of order: put time first and channels last" if misplaced else ""
        raise SnnError(f"{what} must have shape {declared.shape}, got {shape}{hint}")
    if not array.size:
        raise SnnError(f"{what} must have at least one step and one sample, got shape {shape}")
    if declared.signal_type in ("spikes", "mask"):
        array = checks.binary(f"{what}, of signal type {declared.signal_type!r},", array)
    else:
        array = checks.finite(what, array)
    return Bound(torch.from_numpy(array), input_row(declared, "dense_array", array.shape, source=source))


def bind_events(graph: Graph, binding: EventStreamBinding) -> Bound:
    declared, (what, source) = graph.inputs[binding.input_id], _named(binding)
    width = checks.spike_width(declared, "an event stream")
    steps = checks.whole(f"steps_count of {what}", binding.steps_count, 1, checks.MAX_STEPS)
    batch = checks.whole(f"batch_size of {what}", binding.batch_size, 1)
    shape = (steps, batch, width)
    check_size(f"{what}, of shape {shape},", steps * batch * width)
    axes = {
        name: checks.coordinates(f"{name!r} of {what}", getattr(binding, name), size)
        for name, size in zip(("steps", "batches", "channels"), shape, strict=True)
    }
    checks.equal_lengths(what, axes)
    events = (axes["steps"] * batch + axes["batches"]) * width + axes["channels"]
    if (stalled := events[1:] <= events[:-1]).any():
        i = int(stalled.argmax())
        before, at = (tuple(int(axis[j]) for axis in axes.values()) for j in (i, i + 1))
        if at == before:
            raise SnnError(f"{what} has a duplicate event: (step, batch, channel) = {at}, at index {i + 1}")
        raise SnnError(f"{what} must be ordered by step, batch and channel, but {at} at index {i + 1} follows {before}")
    stream = EventStream(events, (steps, batch, *declared.signal.cell_shape))
    return Bound(stream, input_row(declared, "event_stream", stream.shape, event_count=len(events), source=source))


def bind_poisson(graph: Graph, binding: PoissonInputBinding, first_step: int = 0) -> Bound:
    declared, what = graph.inputs[binding.input_id], f"input {binding.input_id!r}"
    width = checks.spike_width(declared, "Poisson input")
    steps = checks.whole(f"steps_count of {what}", binding.steps_count, 1, checks.MAX_STEPS)
    batch = checks.whole(f"batch_size of {what}", binding.batch_size, 1)
    seed = checks.whole(f"the seed of {what}", binding.seed)
    check_size(f"{what}, with a batch of {batch:,},", batch * (4 * width + 64))  # a chance a channel; a protocol entry
    rates = checks.as_array(f"rates_hz of {what}", binding.rates_hz).astype(float).reshape(-1)
    if not len(rates) or (len(rates) > 1 and not binding.categorical):
        expected = "at least one rate" if binding.categorical else "exactly one rate, unless categorical=True"
        raise SnnError(f"rates_hz of {what} must hold {expected}; got {rates.tolist()}")
    chances = np.array(
        [checks.step_chance(f"{what}: a rate", rate, graph.dt_ms, _USE_BACKGROUND) for rate in rates.tolist()]
    )
    if chances.max() > 0.5:
        warnings.warn(
            f"{what}: {rates.max():g} Hz gives a spike probability of {chances.max():g} per step. A step holds at most "
            f"one spike, so these vary less than half as much as Poisson spikes{_USE_BACKGROUND}",
            stacklevel=2,
        )
    # An input's rank stands in for the epoch, so that two inputs with one seed are still independent.
    samples, rank = np.arange(batch), sorted(graph.inputs).index(declared.id)
    choice = (uniforms(seed, rank, RATE_CHOICE, samples, 1)[:, 0] * len(rates)).astype(int)
    chance = chances.astype(np.float32)[choice, None].repeat(width, axis=1)
    row = input_row(
        declared,
        "poisson",
        (steps, batch, *declared.signal.cell_shape),
        protocol="categorical_rate" if binding.categorical else "fixed_rate",
        rates_hz=rates.tolist(),
        realized_rates_hz=rates[choice].tolist(),
        seed=seed,
        selection="uniform_independent_per_presentation" if binding.categorical else "constant",
        **({"first_step": first_step} if first_step else {}),
    )
    return Bound(
        in_shape(PoissonStream(chance, samples, steps, seed, rank, first_step), declared.signal.cell_shape), row
    )
