"""snnTorch: `Leaky` with reset to zero, stepped from Python, each step compiled."""

import snntorch
from snntorch import surrogate
from torch import Tensor

from benchmarks.runner import Runner
from benchmarks.systems import pytorch_loop
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE, Lif


def build(workload: Lif, mode: str, device: str, variant: str) -> Runner:
    leaky = snntorch.Leaky(workload.decay, spike_grad=surrogate.fast_sigmoid(SLOPE), reset_mechanism="zero").to(device)
    empty = leaky.mem

    def neuron(drive: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        spikes, v = leaky(drive, v)
        leaky.mem = empty  # the module keeps its last voltage, which would make the step compile three times
        return spikes, v

    weights = pytorch_loop.leaves(workload.weights, device)
    layer = pytorch_loop.stepped_layer(neuron, weights, pytorch_loop.compiler(variant))
    loss = pytorch_loop.layered_loss(workload, weights, layer)
    return TorchRunner(loss, weights, mode, graph=True, note=f"{variant or 'compiled'} Leaky")
