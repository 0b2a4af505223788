"""snnTorch: `Leaky` with reset to zero, stepped from Python."""

import snntorch
import torch
from snntorch import surrogate
from torch import Tensor

from benchmarks.layers.workloads import Convolutional
from benchmarks.runner import Runner
from benchmarks.systems import conv_stack, pytorch_loop
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE, Lif


def build(workload: Lif | Convolutional, mode: str, device: str, variant: str) -> Runner:
    leaky = snntorch.Leaky(Lif.decay, workload.threshold, surrogate.fast_sigmoid(SLOPE), reset_mechanism="zero").to(
        device
    )
    empty = leaky.mem

    def neuron(drive: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        spikes, v = leaky(drive, v)
        leaky.mem = empty  # the module keeps its last voltage, which would make the step compile three times
        return spikes, v

    def multi_step(drives: Tensor) -> Tensor:
        v, sequence = torch.zeros_like(drives[0]), []
        for drive in drives.unbind():
            spikes, v = neuron(drive, v)
            sequence.append(spikes)
        return torch.stack(sequence)

    if isinstance(workload, Convolutional):
        whole = "network" in variant  # a pool for every step would only lengthen its compilation
        block = conv_stack.multi_step(multi_step, variant) if whole else conv_stack.stepped(neuron, variant)
        return conv_stack.build(workload, device, variant, block, "Leaky")
    weights = pytorch_loop.leaves(workload.weights, device)
    layer = pytorch_loop.stepped_layer(neuron, weights, pytorch_loop.compiler(variant))
    loss = pytorch_loop.layered_loss(workload, weights, layer)
    return TorchRunner(loss, weights, mode, graph=True, note=f"{variant or 'compiled'} Leaky")
