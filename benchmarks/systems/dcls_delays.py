"""DCLS: `Dcls1d` with one tap for each connection, between compiled steps of the cells."""

import torch
from DCLS.construct.modules import Dcls1d
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from benchmarks.layers.workloads import Delayed
from benchmarks.runner import Runner
from benchmarks.systems import pytorch_loop
from benchmarks.torch_runner import TorchRunner, data

VERSION = "v0"
"""Its quickest kernel to construct. It has two taps, as ours has. All versions then run the same convolution."""


def _convolution(workload: Delayed, index: int) -> Dcls1d:
    weight, delay = (torch.from_numpy(workload.weights[f"{name}{index}"]) for name in ("in", "delay"))
    module = Dcls1d(*weight.shape, kernel_count=1, dilated_kernel_size=workload.taps, bias=False, version=VERSION)
    with torch.no_grad():
        module.weight[:, :, 0] = weight.T
        # A position counts from the middle of the kernel, whose last tap has no delay.
        module.P[0, :, :, 0] = workload.longest - workload.taps // 2 - delay.T
    return module


def build(workload: Delayed, mode: str, device: str, variant: str) -> Runner:
    torch.backends.cudnn.benchmark = True
    modules = [_convolution(workload, i).to(device) for i in range(len(workload.sizes))]
    x, labels = data(workload, device)
    cells = pytorch_loop.lif_layer(variant)

    def loss() -> Tensor:
        activity = x
        for i, module in enumerate(modules):
            drives = module(pad(activity.permute(1, 2, 0), (workload.longest, 0)))
            activity = cells(drives.permute(2, 0, 1).contiguous(), i, module is modules[-1])
        return cross_entropy(activity, labels)

    weights = {f"in{i}": module.weight for i, module in enumerate(modules)}
    delays = {f"delay{i}": module.P for i, module in enumerate(modules)}
    return TorchRunner(loss, weights | delays, mode, graph=True, note=f"Dcls1d {VERSION}, compiled cells")
