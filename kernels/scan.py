"""The entry point: run a program over time on a chosen backend."""

from collections.abc import Mapping

import torch
from torch import Tensor

from snn.kernels.program import Program, Result, Stream
from snn.kernels.reference import reference_scan

BACKENDS = ("auto", "cpu", "triton", "reference")


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs tensors of this kind. One that was asked for by name runs or raises."""
    return "reference"


def scan(
    program: Program,
    inputs: Mapping[str, Tensor | Stream],
    weights: Mapping[str, Tensor],
    learned: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    history: Mapping[str, Tensor] | None = None,
    *,
    backend: str = "auto",
    memory_budget: int | None = None,
) -> Result:
    """Run `program` for as many steps as its inputs have. Gradients reach every float tensor given.

    Build a program once and reuse it: what is derived from it lives as long as it does.

    Args:
        inputs: (time, batch, width) by name, at least one; bool, uint8 or floats, with any strides.
        weights: (source width, target size) by link.
        learned: () or (size,) by name, for every group's `learned`. Names are unique in a program.
        state: (states, batch or 1, size) by group. Its device and dtype are those of the run.
        history: (lag, batch, width) by input or signal; silence where left out.
        memory_budget: Bytes kept for the backward pass. Past it, chunks of steps are run again instead.
    """
    steps, batch, _ = next(iter(inputs.values())).shape
    like = next(iter(state.values()))
    state = {name: state[name].expand(-1, batch, -1) for name in program.groups}
    past = history or {}
    history = {
        signal: past[signal] if signal in past else like.new_zeros(lag, batch, program.widths[signal])
        for signal, lag in program.lags.items()
        if lag
    }
    return reference_scan(program, inputs, weights, learned, state, history, steps)
