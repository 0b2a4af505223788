"""What snnTorch and SpikingJelly share on a convolutional network: all but the cells.

Time is folded into the batch for convolutions and pools, and the readout sums before it projects.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv2d, cross_entropy, max_pool2d

from benchmarks.layers.workloads import Convolutional
from benchmarks.runner import Runner
from benchmarks.systems import pytorch_loop
from benchmarks.torch_runner import TorchRunner, data

Cells = Callable[[Tensor], Tensor]
"""From drives to spikes, both (time, batch, ...)."""


def stepped(neuron: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], variant: str) -> Cells:
    """A loop over `neuron(drive, v) -> (spikes, v)`, which the variant "compiled step" compiles."""
    step = pytorch_loop.compiler("" if "step" in variant else "eager")(neuron)

    def cells(drives: Tensor) -> Tensor:
        v, sequence = torch.zeros_like(drives[0]), []
        for drive in drives.unbind():
            spikes, v = step(drive, v)
            sequence.append(spikes)
        return torch.stack(sequence)

    return cells


def build(workload: Convolutional, device: str, variant: str, cells: Cells, note: str) -> Runner:
    """`variant` says whether the layout is "channels-last", and whether the whole "network" is compiled."""
    torch.backends.cudnn.benchmark = True
    channels_last = "channels-last" in variant
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, labels = data(workload, device)
    x = x.flatten(0, 1).contiguous(memory_format=layout)
    weights = pytorch_loop.leaves(workload.weights, device)
    kernels = [weights[f"conv{i}"] for i in range(len(workload.channels))]
    for kernel in kernels:
        kernel.data = kernel.data.contiguous(memory_format=layout)
    leading = workload.steps, workload.batch

    def spikes_of(drives: Tensor) -> Tensor:
        # Cells see the values in the order of memory. Otherwise stacking their steps would undo the layout.
        if channels_last:
            return cells(drives.permute(0, 2, 3, 1).unflatten(0, leading)).flatten(0, 1).permute(0, 3, 1, 2)
        return cells(drives.unflatten(0, leading)).flatten(0, 1)

    def loss() -> Tensor:
        activity = x
        for kernel in kernels:
            activity = max_pool2d(spikes_of(conv2d(activity, kernel, padding=workload.padding)), 2)
        return cross_entropy(activity.unflatten(0, leading).sum(0).flatten(1) @ weights["out"], labels)

    wrap = pytorch_loop.compiler("" if "network" in variant else "eager")
    return TorchRunner(wrap(loss), weights, "train", graph=True, note=note)
