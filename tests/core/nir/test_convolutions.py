"""Convolution and pooling in and out of NIR, against plain PyTorch loops."""

import zipfile
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

import snn
from snn import ms
from tests.core.nir.helpers import DT, assert_survives_round_trips, graph_of, imported, lif, model_of, nir, noise, run


def plain_loop(layers, x, step=DT):
    """The spikes of each layer of cells, by name, from a chain of NIR nodes. `step` is in the graph's unit of time."""
    voltages, pasts, spikes = {}, {}, {}

    def pair(value):
        return value if isinstance(value, str) else tuple(np.broadcast_to(value, 2).tolist())

    def tensor(values):
        return torch.as_tensor(np.asarray(values), dtype=x.dtype)

    for y in x:
        for name, node in layers.items():
            if isinstance(node, nir.Conv2d):
                sizes = pair(node.stride), pair(node.padding), pair(node.dilation), int(node.groups)
                y = functional.conv2d(y, tensor(node.weight), tensor(node.bias), *sizes)
            elif isinstance(node, nir.SumPool2d | nir.AvgPool2d):
                sizes = pair(node.kernel_size), pair(node.stride), pair(node.padding)
                y = functional.avg_pool2d(y, *sizes, divisor_override=1 if isinstance(node, nir.SumPool2d) else None)
            elif isinstance(node, nir.Flatten):
                y = y.flatten(1)
            elif isinstance(node, nir.Affine):
                y = functional.linear(y, tensor(node.weight), tensor(node.bias))
            elif isinstance(node, nir.Scale):
                y = y * tensor(node.scale)
            elif isinstance(node, nir.Delay):
                pasts.setdefault(name, []).append(y)
                y = sum(past * tensor(np.rint(node.delay / step) == lag) for lag, past in enumerate(pasts[name][::-1]))
            else:
                v = voltages.get(name, 0)
                if isinstance(node, nir.IF):
                    v = v + tensor(node.r * step) * y
                else:
                    v = v + tensor(step / node.tau) * (tensor(node.r) * y - v)
                fired = v > tensor(node.v_threshold)
                voltages[name], y = v.masked_fill(fired, 0), fired.to(x.dtype)
                spikes.setdefault(name, []).append(fired)
    return {name: torch.stack(steps) for name, steps in spikes.items()}


def chain(shape, layers):
    nodes = {"input": nir.Input(np.array(shape)), **layers, "output": nir.Output(None)}
    return nir.NIRGraph(nodes, list(pairwise(nodes)), type_check=False)


def eighths(*shape, mean=0.1):
    """Weights whose sums are exact in any order, so that rounding decides no spike."""
    return np.rint(8 * np.random.default_rng(shape).normal(mean, 0.3, shape)) / 8


def conv(*kernel, stride=1, padding=0, dilation=1, groups=1):
    return nir.Conv2d(None, eighths(*kernel), stride, padding, dilation, groups, eighths(kernel[0], mean=0) / 2)


def pool(kind, size=2, stride=2, padding=0):
    return getattr(nir, f"{kind}Pool2d")(size, stride, padding)


def cells(r=1.0):
    return nir.IF(np.array(r) / DT, np.ones(np.shape(r)))


def steps(*shape):
    return nir.Delay(np.random.default_rng(0).integers(0, 4, shape) * DT)


FLAT = nir.Flatten(None, 0)
CHAINS = {
    "pooled spikes": [conv(4, 2, 3, 3), cells(), pool("Sum"), conv(2, 4, 2, 2), cells(), pool("Avg"), FLAT, cells()],
    "pooled currents": [conv(4, 2, 3, 3), pool("Avg"), cells(), FLAT, nir.Affine(eighths(5, 48), eighths(5)), cells()],
    "geometry": [conv(4, 1, 3, 2, stride=(2, 1), padding=(1, 2), dilation=(1, 3), groups=2), cells()],
    "named padding": [conv(3, 2, 3, 5, padding="same"), cells(), conv(2, 3, 3, 3, padding="valid"), lif((), 0.002, 5)],
    "odd pools": [pool("Sum", (3, 2), (1, 2)), pool("Avg", 2, 1), pool("Avg", 2, 2, 1), cells()],
    "maps in a row": [conv(3, 2, 3, 3), conv(2, 3, 2, 2), nir.Scale(np.array([2.0, 0.5])[:, None, None]), cells()],
    "a matrix after a kernel": [conv(2, 2, 5, 5), FLAT, nir.Affine(eighths(5, 48), eighths(5)), cells()],
    "flat cells after a kernel": [conv(2, 2, 5, 5), FLAT, cells()],
    "a gain for each cell": [conv(2, 2, 3, 3), cells(np.random.default_rng(0).choice([0.5, 1, 2], (2, 6, 8)))],
    "one delay": [nir.Delay(np.array(DT)), conv(2, 2, 3, 3), nir.Delay(np.array(2 * DT)), cells()],
    "a delay for each pixel": [steps(2, 8, 10), conv(2, 2, 3, 3), steps(2, 6, 8), cells()],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_layers_fires_as_a_plain_loop_and_survives_round_trips(name, tmp_path):
    layers, x = {f"n{i}": node for i, node in enumerate(CHAINS[name])}, noise(2, 8, 10, steps=20)
    *_, expected = plain_loop(layers, torch.from_numpy(x).double()).values()
    assert 0.02 < expected.float().mean() < 0.9
    model = imported(chain((2, 8, 10), layers))
    assert torch.equal(run(model, x)["output"], expected.float())
    snn.nir.to_nir(model, tmp_path / "model.nir")
    assert torch.equal(run(imported(tmp_path / "model.nir"), x)["output"], expected.float())


def test_an_imported_convolution_keeps_its_kernel_and_one_bias_a_channel():
    node = conv(4, 2, 3, 3)
    weights = imported(chain((1, 2, 8, 10), {"conv": node, "maps": cells()})).weights()
    assert set(weights) == {"input_to_maps.weight", "input_to_maps.bias"}
    np.testing.assert_array_equal(weights["input_to_maps.weight"], node.weight)
    np.testing.assert_array_equal(weights["input_to_maps.bias"], node.bias)


def test_a_loop_through_pooling_and_a_shortcut_match_a_plain_loop():
    forward, back, x = conv(2, 2, 3, 3, padding=1), conv(2, 2, 2, 2, padding=1), noise(2, 6, 6, steps=20)
    nodes = {"forward": forward, "back": back, "a_pool": pool("Avg", 2, 1), "maps": cells()}
    edges = "input>forward forward>maps input>maps maps>a_pool a_pool>back back>maps maps>output"
    graph = graph_of(edges, input=nir.Input([2, 6, 6]), output=nir.Output([2, 6, 6]), **nodes)

    def convolved(node, y):
        return functional.conv2d(y, torch.tensor(node.weight), torch.tensor(node.bias), padding=1)

    v, spikes = 0, [torch.zeros(2, 2, 6, 6).double()]
    for frame in torch.from_numpy(x).double():
        v = v + frame + convolved(forward, frame) + convolved(back, functional.avg_pool2d(spikes[-1], 2, 1))
        spikes.append((v > 1).double())
        v = v * (1 - spikes[-1])
    expected = torch.stack(spikes[1:]).float()
    assert 0.1 < expected.mean() < 0.9 and torch.equal(run(imported(graph), x)["output"], expected)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([conv(4, 3, 3, 3)], r"for 2 input channels and groups=1, got \(4, 3, 3, 3\)"),
        ([conv(4, 2, 3, 3, dilation=4)], r"a window of \[9, 9\] does not fit \(2, 8, 10\)"),
        ([conv(4, 2, 3, 3, stride=0)], "whole numbers from 1 in stride"),
        ([conv(4, 2, 2, 2, padding="same")], "'same' needs stride 1 and an odd window"),
        ([conv(4, 2, 3, 3, padding=10**6)], "past the limit"),
        ([pool("Sum", 1.5)], "whole numbers from 1 in kernel_size"),
        ([pool("Avg", 9)], "does not fit"),
        ([FLAT, pool("Sum")], r"takes maps shaped \(channels, height, width\), but the shape \(160,\) arrives"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_import_refuses_a_window_that_does_not_fit(layers, message):
    with pytest.raises(snn.SnnError, match=f"NIR node 'n{len(layers) - 1}'.*{message}"):
        imported(chain((2, 8, 10), {f"n{i}": node for i, node in enumerate(layers)}))


def random_model(seed):
    """Two layers of maps and a dense one, with random cells, windows, synapses, biases, delays and loops."""
    rng, net = np.random.default_rng(seed), snn.Network("maps", dt=1 * ms)
    source = net.input("x", shape=("time", "batch", 2, 9, 12), signal_type="spikes")
    neurons = [
        snn.Leaky(snn.Learnable(rng.uniform(0.5, 0.9, 4)), reset="hard"),
        snn.IF(reset="hard"),
        snn.LIF(tau_mem=5 * ms, threshold_mv=-64, bias_na=0.05),
    ]
    synapses = [snn.Delta(), snn.ExponentialCurrent(tau=1 * ms)]

    def connect(signal, port, name, window):
        shape = 4, signal.cell_shape[0] // window.groups, *window.kernel_size
        weight = rng.uniform(0, 3, shape) / np.prod(shape[1:])
        options = {"bias": rng.uniform(0, 0.1, 4)} if rng.random() < 0.5 else {}
        options |= {"delay": 2 * ms} if rng.random() < 0.5 else {}
        net.connect(
            signal, port, name=name, synapse=rng.choice(synapses), connectivity=window, weight=weight, **options
        )

    for name in ("a", "b"):
        window = snn.Conv2d((3, int(rng.choice([1, 3]))), padding="same", groups=int(rng.choice([1, 2])))
        maps = net.population(name, shape=(4, *source.cell_shape[1:]), neuron=rng.choice(neurons))
        connect(source, maps.excitatory, f"to_{name}", window)
        if rng.random() < 0.5:
            connect(maps.spikes, maps.inhibitory, f"{name}_loop", snn.Conv2d(3, padding=1))
        source = snn.ops.pool(maps.spikes, size=2, operation=str(rng.choice(["sum", "mean"])), name=f"{name}_pooled")
        net.output(f"{name}_out", source)
    last = net.population("last", size=3, neuron=snn.Leaky(0.9, reset="hard"))
    net.connect(source, last.excitatory, name="dense", synapse=snn.Delta(), weight=rng.random((24, 3)) / 9, bias=0.11)
    net.output("spikes", last.spikes)
    net.output("scores", snn.ops.linear(source, size=2, name="mix"))
    return model_of(net)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_convolutional_network_survives_round_trips(seed, tmp_path):
    assert_survives_round_trips(random_model(seed), noise(2, 9, 12, steps=20), tmp_path)


def small(neuron=None, synapse=None, connectivity=snn.Conv2d(3), operation="sum"):  # noqa: B008
    net = snn.Network("small", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 1, 4, 4), signal_type="spikes")
    maps = net.population("maps", shape=(1, 2, 2), neuron=neuron or snn.IF(reset="hard"))
    net.connect(x, maps.excitatory, name="x_maps", synapse=synapse or snn.Delta(), connectivity=connectivity)
    net.output("y", snn.ops.pool(maps.spikes, size=2, operation=operation, name="pooled"))
    return model_of(net)


def test_the_nir_package_reads_and_checks_an_exported_convolution(tmp_path):
    snn.nir.to_nir(small(), tmp_path / "model.nir")
    kinds = {name: type(node).__name__ for name, node in nir.read(tmp_path / "model.nir").nodes.items()}
    assert kinds == {"x": "Input", "x_maps": "Conv2d", "maps": "IF", "pooled": "SumPool2d", "y": "Output"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operation": "max"}, "'pooled': NIR has no max pooling"),
        ({"connectivity": None}, r"'pooled': a matrix feeds its source 'maps.spikes'.*the shape \(1, 2, 2\)"),
        ({"neuron": snn.LIF(bias_na=np.arange(4.0))}, "'x_maps': NIR has no bias that differs within a channel"),
        ({"neuron": snn.LIF(capacitance_nf=np.arange(1.0, 5)), "synapse": snn.Direct()}, "'x_maps': the cells of a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_refuses_by_name(options, message):
    with pytest.raises(snn.SnnError, match=message):
        snn.nir.to_nir(small(**options))


def counted_events(archive, names):
    """N-MNIST recordings as the number of events in each of 300 steps of 1 ms: (time, sample, polarity, y, x)."""
    counts = np.zeros((300, len(names), 2, 34, 34), np.uint8)
    for sample, name in enumerate(names):
        x, y, high, middle, low = np.frombuffer(archive.read(name), np.uint8).reshape(-1, 5).astype(int).T
        step = ((high & 127) << 16 | middle << 8 | low) // 1000
        np.add.at(counts[:, sample], tuple(index[step < 300] for index in (step, high >> 7, y, x)), 1)
    return torch.from_numpy(counts)


def test_the_nir_papers_network_classifies_nmnist_with_the_spikes_of_a_plain_loop(real_data):
    path = real_data / "nir" / "cnn_sinabs.nir"
    nodes, model = nir.read(path).nodes, imported(path, backend="cpu")
    layers, correct = {str(i): nodes[str(i)] for i in range(13)}, 0
    with zipfile.ZipFile(real_data / "nmnist_1100.zip") as archive:
        names = sorted(name for name in archive.namelist() if "Test/" in name and name.endswith(".bin"))
        assert len(names) == 100
        for batch in np.reshape(names, (-1, 20)):
            x = counted_events(archive, batch).float()
            expected = plain_loop(layers, x, step=1.0)
            with torch.no_grad():
                ours = model({"input": x}, record=[f"{name}.spikes" for name in expected])
            for name, spikes in expected.items():
                assert torch.equal(ours.recordings[f"{name}.spikes"].bool(), spikes), name
            labels = torch.tensor([int(name.split("/")[-2]) for name in batch])
            correct += int((ours.outputs["output"].sum(0).argmax(1) == labels).sum())
    assert correct >= 97
