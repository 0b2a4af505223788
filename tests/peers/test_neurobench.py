"""`snn.profile` against the `neurobench` package, which counts the same networks built in snnTorch."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import snn
from snn.nn import Neurons, OverTime

pytest.importorskip("neurobench")
snntorch = pytest.importorskip("snntorch")

BETA = 0.75


def their_figures(layers, loader):
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics.static import ConnectionSparsity, Footprint
    from neurobench.metrics.workload import ActivationSparsity, SynapticOperations
    from neurobench.models import SNNTorchModel

    cells = {"beta": BETA, "init_hidden": True}
    parts = [snntorch.Leaky(**cells) if part is None else part for part in layers]
    net = nn.Sequential(*parts, snntorch.Leaky(**cells, output=True))
    constants = sum(buffer.nbytes for buffer in net.buffers())  # snnTorch keeps a cell's constants as buffers
    metrics = [[Footprint, ConnectionSparsity], [ActivationSparsity, SynapticOperations]]
    with torch.no_grad():
        found = Benchmark(SNNTorchModel(net), loader, [], [], metrics).run(quiet=True)
    return found | {"Footprint": found["Footprint"] - constants}


def as_stack(layers):
    parts = [Neurons(snn.Leaky(BETA)) if part is None else OverTime(part) for part in (*layers, None)]
    return nn.Sequential(*parts)


def as_graph(layers, shape):
    net = snn.Network("peer", dt=1 * snn.ms)
    source, example = net.input("x", shape=("time", "batch", *shape), signal_type="continuous"), torch.zeros(1, *shape)
    for i, part in enumerate(part for part in layers if part is not None):
        example = part(example)
        if isinstance(part, nn.MaxPool2d | nn.AvgPool2d):
            operation = "max" if isinstance(part, nn.MaxPool2d) else "mean"
            source = snn.ops.pool(source, size=2, operation=operation, name=f"pool{i}")
        elif not isinstance(part, nn.Flatten):
            cells = net.population(f"cells{i}", shape=tuple(example.shape[1:]), neuron=snn.Leaky(BETA))
            options = {"weight": part.weight.detach().T.numpy()} if isinstance(part, nn.Linear) else {}
            options = options or {
                "weight": part.weight.detach().numpy(),
                "connectivity": snn.Conv2d(part.kernel_size, part.stride, part.padding, groups=part.groups),
            }
            net.connect(source, cells.excitatory, name=f"link{i}", synapse=snn.Delta(), **options)
            source = cells.spikes
    return snn.Model(snn.compile(net))


def dense():
    return [nn.Linear(20, 16, bias=False), None, nn.Linear(16, 5, bias=False)], (20,)


def convolutional():
    first = nn.Conv2d(2, 8, 3, padding=1, bias=False)
    second = nn.Conv2d(8, 4, 3, stride=2, padding=2, groups=2, bias=False)
    layers = [first, None, nn.MaxPool2d(2), second, None, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 5, bias=False)]
    return layers, (2, 10, 10)


@pytest.mark.parametrize("network", [dense, convolutional])
def test_graphs_and_stacks_agree_with_neurobench(network):
    torch.manual_seed(0)
    layers, shape = network()
    for weight in nn.ModuleList(filter(None, layers)).parameters():
        # Sums of these are exact in any order, and none lands on the threshold, so the spikes are the same.
        weight.data = torch.randint(-3, 5, weight.shape) * (33 / 256)
    x = (torch.rand(12, 8, *shape) < 0.3).float()
    loader = DataLoader(TensorDataset(x, torch.zeros(12)), batch_size=7)
    theirs = their_figures(layers, loader)
    operations = theirs["SynapticOperations"]
    assert operations["Effective_ACs"] and bool(operations["Effective_MACs"]) == (network is convolutional)
    for model in as_graph(layers, shape), as_stack(layers):
        ours = snn.profile(model, loader, batch_first=True)
        assert ours.accumulates == pytest.approx(operations["Effective_ACs"], rel=1e-12)
        assert ours.multiply_accumulates == pytest.approx(operations["Effective_MACs"], rel=1e-12)
        assert ours.dense_operations == operations["Dense"]
        assert ours.activation_sparsity == pytest.approx(theirs["ActivationSparsity"], rel=1e-6)
        assert round(ours.connection_sparsity, 4) == theirs["ConnectionSparsity"]
        assert ours.footprint_bytes == theirs["Footprint"]
