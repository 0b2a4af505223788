"""SpikingJelly: its multi-step LIF (a Triton kernel on a GPU) where there is no recurrence, else `lif_step`."""

import torch
from spikingjelly.activation_based import functional, surrogate
from torch import Tensor

from benchmarks.runner import Runner
from benchmarks.systems import pytorch_loop
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE, Lif


def build(workload: Lif, mode: str, device: str, variant: str) -> Runner:
    settings = 1 / (1 - workload.decay), False, 1.0, 0.0, surrogate.SuperSpike(alpha=SLOPE), True

    def neuron(drive: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return functional.lif_step(drive, v, *settings)

    def multi_step(drives: Tensor, index: int, last: bool) -> Tensor:
        spikes = functional.lif_multi_step(drives, torch.zeros_like(drives[0]), *settings)[0]
        return spikes.sum(0) if last else spikes

    weights = pytorch_loop.leaves(workload.weights, device)
    if device == "cuda" and not workload.recurrent:
        kernel = functional.neuron_implementation("lif", weights["out"].device)["implementation"]
        layer, note = multi_step, f"lif_multi_step ({kernel})"
    else:
        layer = pytorch_loop.stepped_layer(neuron, weights, pytorch_loop.compiler(variant))
        note = f"{variant or 'compiled'} lif_step"
    loss = pytorch_loop.layered_loss(workload, weights, layer)
    return TorchRunner(loss, weights, mode, graph=variant != "uncaptured", note=note)
