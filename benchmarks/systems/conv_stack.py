"""What snnTorch and SpikingJelly share on a convolutional network: all but the cells.

Time is folded into the batch for convolutions, and the readout sums before it projects.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv2d, cross_entropy, max_pool2d

from benchmarks.layers.workloads import Convolutional
from benchmarks.runner import Runner
from benchmarks.systems import pytorch_loop
from benchmarks.torch_runner import TorchRunner, data

Block = Callable[[Tensor, int], Tensor]
"""Cells and their pool. `block(drives, steps)` takes and gives (time x batch, channels, height, width)."""


def stepped(neuron: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], variant: str) -> Block:
    """A loop over `neuron(drive, v) -> (spikes, v)`. It pools each step's spikes while they are in the cache."""

    @pytorch_loop.compiler("" if "step" in variant else "eager")
    def step(drive: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        spikes, v = neuron(drive, v)
        return max_pool2d(spikes, 2), v

    def block(drives: Tensor, steps: int) -> Tensor:
        parts, sequence = drives.chunk(steps), []
        # Asking for its gradient lets the first step share the compiled code of the others.
        v = torch.zeros_like(parts[0], requires_grad=True) if "step" in variant else torch.zeros_like(parts[0])
        for drive in parts:
            pooled, v = step(drive, v)
            sequence.append(pooled)
        return torch.cat(sequence)

    return block


def multi_step(cells: Callable[[Tensor], Tensor], variant: str) -> Block:
    """For `cells(drives) -> spikes`, both (time, batch, ...)."""

    def block(drives: Tensor, steps: int) -> Tensor:
        # Cells see the values in the order of memory. Otherwise stacking their steps would undo the layout.
        axis = 3 if "channels-last" in variant else 1
        spikes = cells(drives.movedim(1, axis).unflatten(0, (steps, -1)))
        return max_pool2d(spikes.flatten(0, 1).movedim(axis, 1), 2)

    return block


def build(workload: Convolutional, device: str, variant: str, block: Block, note: str) -> Runner:
    """`variant` says whether the layout is "channels-last", and whether the whole "network" is compiled."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if "channels-last" in variant else torch.contiguous_format
    x, labels = data(workload, device)
    x = x.flatten(0, 1).contiguous(memory_format=layout)
    weights = pytorch_loop.leaves(workload.weights, device)
    kernels = [weights[f"conv{i}"] for i in range(len(workload.channels))]
    for kernel in kernels:
        kernel.data = kernel.data.contiguous(memory_format=layout)

    def loss() -> Tensor:
        activity = x
        for kernel in kernels:
            activity = block(conv2d(activity, kernel, padding=workload.padding), workload.steps)
        counts = activity.unflatten(0, (workload.steps, -1)).sum(0)
        return cross_entropy(counts.flatten(1) @ weights["out"], labels)

    wrap = pytorch_loop.compiler("" if "network" in variant else "eager")
    return TorchRunner(wrap(loss), weights, "train", graph=True, note=note)
