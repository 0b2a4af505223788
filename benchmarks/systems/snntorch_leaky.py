"""snnTorch: `Leaky` with reset to zero, stepped from Python."""

import snntorch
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

    if isinstance(workload, Convolutional):
        return conv_stack.build(workload, device, variant, conv_stack.stepped(neuron, variant), "Leaky")
    weights = pytorch_loop.leaves(workload.weights, device)
    layer = pytorch_loop.stepped_layer(neuron, weights, pytorch_loop.compiler(variant))
    loss = pytorch_loop.layered_loss(workload, weights, layer)
    return TorchRunner(loss, weights, mode, graph=True, note=f"{variant or 'compiled'} Leaky")
