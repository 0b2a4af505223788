"""SpikingJelly: its multi-step LIF (a Triton kernel on a GPU) where there is no recurrence, else `lif_step`.

On a convolutional network both are tried.
"""

import torch
from spikingjelly.activation_based import functional, surrogate
from torch import Tensor

from benchmarks.layers.workloads import Convolutional
from benchmarks.runner import Runner
from benchmarks.systems import conv_stack, pytorch_loop
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE, Lif


def _multi_step_note(device: str) -> str:
    if device == "cpu":
        return "lif_multi_step"
    kernel = functional.neuron_implementation("lif", torch.empty(0, device=device).device)["implementation"]
    return f"lif_multi_step ({kernel})"


def build(workload: Lif | Convolutional, mode: str, device: str, variant: str) -> Runner:
    settings = 1 / (1 - Lif.decay), False, workload.threshold, 0.0, surrogate.SuperSpike(alpha=SLOPE), True

    def neuron(drive: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return functional.lif_step(drive, v, *settings)

    def multi_step(drives: Tensor, index: int = 0, last: bool = False) -> Tensor:
        spikes = functional.lif_multi_step(drives, torch.zeros_like(drives[0]), *settings)[0]
        return spikes.sum(0) if last else spikes

    if isinstance(workload, Convolutional):
        if "step" in variant:
            return conv_stack.build(workload, device, variant, conv_stack.stepped(neuron, variant), "lif_step")
        return conv_stack.build(
            workload, device, variant, conv_stack.multi_step(multi_step, variant), _multi_step_note(device)
        )
    weights = pytorch_loop.leaves(workload.weights, device)
    if device == "cuda" and not workload.recurrent:
        layer, note = multi_step, _multi_step_note(device)
    else:
        layer = pytorch_loop.stepped_layer(neuron, weights, pytorch_loop.compiler(variant))
        note = f"{variant or 'compiled'} lif_step"
    loss = pytorch_loop.layered_loss(workload, weights, layer)
    return TorchRunner(loss, weights, mode, graph=variant != "uncaptured", note=note)
