"""Slices of populations, against the same networks written with whole matrices and indexed results."""

import numpy as np
import pytest
import torch

import snn
from snn import Hz, ms, mV
from snn.graph.links import sparse_link

SIZE = 40
CELL = snn.Leaky(beta=0.5)


def driven(size=SIZE):
    """Its weights and its leak are exact in float32, so the order of a sum changes no spike."""
    net = snn.Network("driven", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", size), signal_type="spikes")
    e = net.population("e", size=size, neuron=CELL)
    net.connect(x, e.excitatory, name="x_e", synapse=snn.Delta(), connectivity=snn.OneToOne(), weight=0.75)
    return net, e


def spikes(steps=7, batch=2, size=SIZE):
    return {"x": torch.rand(steps, batch, size, generator=torch.Generator().manual_seed(0)) < 0.5}


def test_projections_between_slices_equal_their_listed_connections(backend):
    rng = np.random.default_rng(0)
    eighths = lambda *shape: rng.integers(-3, 4, shape) / 8  # noqa: E731
    net, e = driven()
    cases = {
        "padded": (e[:20], e[20:], {"weight": eighths(20, 20)}),
        "masked": (e[:30], e[10:], {"weight": eighths(30, 30)}),
        "listed": (e[[9, 2, 5]], e[[30, 2, 7, 1]], {"weight": eighths(3, 4), "delay": rng.integers(1, 4, (3, 4)) * ms}),
        "sparse": (e[5:25], e[::-2], {"weight": 0.25, "connectivity": snn.FixedIndegree(3)}),
    }
    for name, (source, target, options) in cases.items():
        net.connect(source.spikes, target.excitatory, name=name, synapse=snn.Delta(), **options)
    model = snn.Model(snn.compile(net), backend=backend)

    plain, whole = driven()
    exists = {}
    for name in cases:
        found, weight = model.connections(name), model.parameter(f"{name}.weight").detach()
        exists[name] = torch.tensor(getattr(model.bundle.graph.connectivity(f"{name}.weight"), "mask", True))
        options = {"weight": weight[exists[name].expand_as(weight)], "delay": found.delays_ms.numpy() * ms}
        edges = snn.Edges(found.sources, found.targets)
        plain.connect(whole.spikes, whole.excitatory, name=name, synapse=snn.Delta(), connectivity=edges, **options)
    reference = snn.Model(snn.compile(plain), backend="reference")
    assert model.connections("listed").sources.tolist() == [9] * 4 + [2] * 3 + [5] * 4
    assert model.connections("listed").targets[:4].tolist() == [30, 2, 7, 1]

    got, expected = (m(spikes(), record=["e.voltage"]).recordings["e.voltage"] for m in (model, reference))
    assert torch.equal(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    for name in cases:
        gradient = model.parameter(f"{name}.weight").grad
        wanted = reference.parameter(f"{name}.weight").grad
        torch.testing.assert_close(gradient[exists[name].expand_as(gradient)], wanted, rtol=1e-4, atol=1e-4)
        link = sparse_link(model.bundle.graph, model.bundle.graph.projections[name])[1]
        assert (link.sources, link.cells, link.shape) == (SIZE, SIZE, gradient.shape)


def test_recordings_and_readouts_of_slices_are_those_of_the_whole(backend, tmp_path):
    net, e = driven()
    net.expose(e.voltage, e.spikes, e[:3].voltage, e[[17, 4]].spikes, e[10:][-1].voltage)
    weight = np.arange(6.0).reshape(3, 2)
    net.output("count", snn.readouts.SpikeCount(source=e[5:8].spikes, classes=2, name="count", weight=weight))
    bundle = snn.load_bundle(snn.compile(net).write(tmp_path / "bundle"))
    model = snn.Model(bundle, backend=backend)
    run = model(spikes())
    voltage, fired, *parts = run.recordings.values()
    assert list(run.recordings)[2:] == ["e[0:3]_voltage", "e[17,4]_spikes", "e[39]_voltage"]
    got = [*parts, run.outputs["count"]]
    expected = [
        voltage[..., :3],
        fired[..., [17, 4]],
        voltage[..., 39:],
        fired[..., 5:8].sum(0) @ torch.tensor(weight).float(),
    ]
    torch.testing.assert_close(got, expected)
    gradients = [
        torch.autograd.grad(sum(x.square().sum() for x in found), model.parameter("x_e.weight"), retain_graph=True)
        for found in (got, expected)
    ]
    torch.testing.assert_close(*gradients)
    assert list(model(spikes(), record=[e[:3].voltage]).recordings) == ["e[0:3].voltage"]


def test_a_bias_a_learned_delay_and_a_background_reach_only_their_slices():
    net = snn.Network("parts", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    e = net.population("e", size=SIZE, neuron=snn.IF(), spiking=False)
    delay = snn.Learnable(1.5 * ms, high=3 * ms)
    net.connect(x[2:], e[[3, 1]].excitatory, name="x_e", synapse=snn.Delta(), weight=1.0, bias=[10, 20], delay=delay)
    for name, cells in ("few", e[5:7]), ("many", e[20:]):
        net.poisson(cells.excitatory, name=name, sources=100, rate=100 * Hz, weight=1 * mV, synapse=snn.Delta())
    voltage = snn.Model(snn.compile(net))({"x": torch.ones(50, 1, 4)}, seed=0).state["e.voltage"][0]
    assert voltage[[3, 1]].tolist() == [500 + 97, 1000 + 97]
    assert voltage.nonzero()[:, 0].tolist() == [1, 3, 5, 6, *range(20, 40)]
    assert ((voltage[5:][voltage[5:] > 0] - 500).abs() < 100).all()


@pytest.mark.parametrize(
    "rule",
    [snn.FixedProbability(1.0), snn.FixedIndegree(9), snn.FixedIndegree(20, allow_repeats=True), snn.FixedTotal(500)],
)
def test_overlapping_slices_have_no_autapses_and_keep_the_rule(rule):
    net, e = driven(20)
    net.connect(e[4:14].spikes, e.excitatory, name="loop", synapse=snn.Delta(), connectivity=rule)
    model = snn.Model(snn.compile(net))
    found = model.connections("loop")
    pairs = list(zip(found.sources.tolist(), found.targets.tolist(), strict=True))
    assert pairs == sorted(pairs) and all(4 <= a < 14 and a != b for a, b in pairs)
    assert len(pairs) == len(model.parameter("loop.weight")) == getattr(rule, "n", 20 * getattr(rule, "k", 9.5))
    if isinstance(rule, snn.FixedIndegree):
        assert (found.targets.bincount() == rule.k).all()
        assert rule.allow_repeats or len(set(pairs)) == len(pairs)


def test_interventions_act_on_a_slice_alone(backend):
    net, e = driven()
    model, options = snn.Model(snn.compile(net), backend=backend), {"record": ["e.spikes"]}
    expected = model(spikes(), **options).recordings["e.spikes"].detach().clone()
    expected[..., :10], expected[..., [30, 12]] = 0, 1
    changes = [snn.DropSpikes(e[:10], 1.0), snn.AddPoissonSpikes(e[[30, 12]], 1000)]
    assert torch.equal(model(spikes(), interventions=changes, **options).recordings["e.spikes"], expected)


def test_a_shaped_population_is_indexed_as_in_numpy():
    maps = snn.Network("maps").population("maps", shape=(3, 2, 2), neuron=CELL)
    assert (maps[1].id, maps[:, 0, 1].id, maps[1:][:2].id) == ("maps[4:8]", "maps[1:10:4]", "maps[4:6]")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (slice(5, 5), "is empty"),
        ([], "is empty"),
        (slice(0, 41), "out of range"),
        ([3, 40], "out of bounds"),
        ([3, 3], "cell 3 more than once"),
        ([0.5], "integer"),
        (slice(0.5, 3), "integer"),
        ((1, 2), "each axis"),
    ],
)
def test_a_bad_slice_is_refused_by_name(key, cause):
    with pytest.raises(snn.SnnError, match=f"slice of 'e'.*{cause}"):
        driven()[1][key]


def test_a_refused_declaration_leaves_no_trace_of_its_slice():
    net, e = driven()
    digest = snn.compile(net).graph.digest
    with pytest.raises(snn.SnnError, match="classes"):
        snn.readouts.SpikeCount(source=e[:3].spikes, classes=0, name="count")
    with pytest.raises(snn.SnnError, match=r"'loop'.* join a cell to itself"):
        net.connect(
            e[:3].spikes, e[[5, 1, 7]].excitatory, name="loop", synapse=snn.Delta(), connectivity=snn.OneToOne()
        )
    assert snn.compile(net).graph.digest == digest


def test_nir_holds_slices_as_whole_matrices():
    net = snn.Network("exported", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    e = net.population("e", size=5, neuron=snn.IF(reset="hard"))
    net.connect(x[[3, 0]], e[2:].excitatory, name="x_e", synapse=snn.Delta(), weight=0.375, bias=0.125)
    net.output("y", e[1:4].spikes)
    model = snn.Model(snn.compile(net))
    nodes = snn.nir.to_nir(model).nodes
    assert (nodes["x_e"].weight != 0).tolist() == [[False] * 4] * 2 + [[True, False, False, True]] * 3
    assert (nodes["x_e"].bias != 0).tolist() == [False, False, True, True, True]
    assert [node.weight.tolist() for node in nodes.values() if type(node).__name__ == "Linear"] == [
        np.eye(5)[1:4].tolist()
    ]
