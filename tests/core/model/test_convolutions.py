"""Shaped signals, convolutions, pools and biases, against PyTorch's own layers."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import snn
from snn import SnnError, ms, mV
from tests.core.networks import assert_agree, observed

SHAPE = (2, 7, 6)


def start(shape=SHAPE, dt=1.0):
    net = snn.Network("net", dt=dt * ms)
    return net, net.input("x", shape=("time", "batch", *shape), signal_type="spikes")


def frames(shape=SHAPE, steps=6, batch=2, density=0.2, seed=0):
    return torch.rand(steps, batch, *shape, generator=torch.Generator().manual_seed(seed)) < density


def each_step(function, x):
    return function(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def small_network(**recurrent):
    """x -> conv -> (recurrent conv) -> pool -> dense -> counts."""
    net, x = start()
    maps = net.population("maps", shape=(3, 5, 4), neuron=snn.LIF(tau_mem=snn.Learnable([5, 10, 20] * ms)))
    h = net.population("h", size=5, neuron=snn.LIF())
    net.connect(x, maps.excitatory, name="conv", synapse=snn.Delta(), connectivity=snn.Conv2d(3), bias=0.5 * mV)
    same = snn.Conv2d(3, padding="same")
    net.connect(
        maps.spikes, maps.excitatory, name="loop", synapse=snn.ExponentialCurrent(), connectivity=same, **recurrent
    )
    pooled = snn.ops.pool(maps.spikes, size=2, operation="max", name="pooled")
    net.connect(pooled, h.excitatory, name="dense", synapse=snn.Delta(), bias=True, delay=1 * ms)
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=3, name="out"))
    net.output("z", snn.readouts.SpikeCount(source=pooled, classes=3, name="direct"))
    net.expose(maps.spikes, pooled)
    return net


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_delivers_what_pytorchs_does(seed):
    rng = np.random.default_rng(seed)
    size, stride, padding, dilation = (tuple(map(int, rng.integers(low, low + 3, 2))) for low in (1, 1, 0, 1))
    groups, delay = int(rng.integers(1, 3)), int(rng.integers(3))
    layer = torch.nn.Conv2d(2, 4, size, stride, padding, dilation, groups)
    x = frames((2, 7, 8), seed=seed)
    expected = each_step(layer, functional.pad(x.float(), (0, 0) * 4 + (delay, 0))[: len(x)])

    net, source = start((2, 7, 8))
    maps = net.population("maps", shape=expected.shape[2:], neuron=snn.LIF())
    window = snn.Conv2d(size, stride, padding, dilation, groups)
    given = {"weight": layer.weight, "bias": layer.bias, "delay": delay * ms}
    net.output("y", net.connect(source, maps.excitatory, name="k", synapse=snn.Delta(), connectivity=window, **given))
    model = snn.Model(snn.compile(net), backend="reference")
    actual = model({"x": x}).outputs["y"]
    torch.testing.assert_close(actual, expected)
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), m.parameters()) for y, m in ((actual, model), (expected, layer))
    )
    torch.testing.assert_close(ours, theirs)
    dense = model.bundle.graph.connectivity("k.weight").to_dense(layer.weight)
    torch.testing.assert_close(
        x[0].flatten(1).float() @ dense, (expected[delay] - layer.bias[:, None, None]).flatten(1)
    )


@pytest.mark.parametrize("operation", ["max", "sum", "mean"])
@pytest.mark.parametrize(("size", "stride"), [(2, None), ((3, 2), (2, 1))])
def test_a_pool_is_pytorchs_wherever_it_is_read(operation, size, stride):
    def pool(x):
        if operation == "max":
            return functional.max_pool2d(x, size, stride)
        return functional.avg_pool2d(x, size, stride, divisor_override=1 if operation == "sum" else None)

    net, source = start()
    settings = {"size": size, "stride": stride, "operation": operation}
    pooled = snn.ops.pool(source, name="pooled", **settings)
    net.output("total", snn.ops.reduce(pooled, operation="sum", over="time", name="total"))
    net.output("mapped", snn.ops.linear(snn.ops.select_final(pooled, name="last"), size=3, name="mapped"))
    counted = snn.ops.reduce(source, operation="sum", over="time", name="counted")
    net.output("afterwards", snn.ops.pool(counted, name="afterwards", **settings))
    model, x = snn.Model(snn.compile(net), backend="reference"), frames().float()
    expected = each_step(pool, x)
    torch.testing.assert_close(model({"x": x}, record=[pooled]).recordings["pooled.value"], expected)
    outputs = model({"x": x}).outputs
    torch.testing.assert_close(outputs["total"], expected.sum(0))
    torch.testing.assert_close(outputs["mapped"], expected[-1].flatten(1) @ model.parameter("mapped.weight"))
    torch.testing.assert_close(outputs["afterwards"], pool(x.sum(0)))


def test_backends_agree(backend, device):
    bundle, x = snn.compile(small_network()), frames(steps=8)
    expected = observed(snn.Model(bundle, backend="reference"), {"x": x}, count=["maps", "h"])
    assert all(value.any() for value in expected.values())
    assert_agree(
        observed(snn.Model(bundle, backend=backend).to(device), {"x": x.to(device)}, count=["maps", "h"]), expected
    )


def test_a_cycle_may_pass_through_a_pool(backend, device):
    net, x = start((2, 4, 4))
    maps = net.population("maps", shape=(2, 4, 4), neuron=snn.LIF())
    net.connect(x, maps.excitatory, name="drive", synapse=snn.Delta(), connectivity=snn.OneToOne(), weight=9.0)
    pooled = snn.ops.pool(maps.spikes, size=2, operation="max", name="pooled")
    net.connect(pooled, maps.excitatory, name="back", synapse=snn.Delta())
    net.expose(maps.spikes, maps.voltage)
    bundle, x = snn.compile(net), frames((2, 4, 4), steps=10)
    expected = observed(snn.Model(bundle, backend="reference"), {"x": x})
    assert bundle.graph.projections["back"].delay_steps == 1 and expected["grad back.weight"].any()
    assert_agree(observed(snn.Model(bundle, backend=backend).to(device), {"x": x.to(device)}), expected)


def test_results_and_state_keep_their_shape_and_a_split_run_is_the_whole(tmp_path):
    model, x = snn.Model(snn.compile(small_network(delay=2 * ms))), frames(steps=12)
    whole, first = model({"x": x}, count=["maps"], spike_times=["maps"]), model({"x": x[:5]})
    assert (
        whole.counts["maps"].shape
        == whole.state["maps.voltage"].shape
        == whole.state["loop.current"].shape
        == (2, 3, 5, 4)
    )
    assert whole.state.history["maps.spikes"].shape == (2, 2, 3, 5, 4)
    assert whole.recordings["pooled_value"].shape == (12, 2, 3, 2, 2)
    assert (
        whole.spike_times["maps"].cells.tolist() == whole.recordings["maps_spikes"].flatten(2).nonzero()[:, 2].tolist()
    )
    snn.save_runtime_state(tmp_path / "state.npz", first.state)
    second = model({"x": x[5:]}, snn.load_runtime_state(tmp_path / "state.npz"))
    assert all(torch.equal(second.state[name], value) for name, value in whole.state.items())


def test_repeated_calls_follow_their_parameters():
    bundle, x = snn.compile(small_network()), frames(steps=8)
    model, plain = snn.Model(bundle), snn.Model(bundle, backend="reference")
    for seed in range(4):
        for each in (model, plain):
            each.load_weights(snn.Model(bundle, seed=seed).weights())
        assert_agree(observed(model, {"x": x}), observed(plain, {"x": x}))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_recurrent_convolution_has_no_autapses_unless_allowed(groups):
    def matrix(**keywords):
        net, _ = start()
        maps = net.population("maps", shape=(4, 3, 3), neuron=snn.LIF(bias_na=20))
        window = snn.Conv2d(3, padding=2, dilation=2, groups=groups)
        net.connect(
            maps.spikes, maps.excitatory, name="k", synapse=snn.Delta(), connectivity=window, weight=1.0, **keywords
        )
        model = snn.Model(snn.compile(net), backend="reference")
        model({"x": frames()}, record=["k.jump"]).recordings["k.jump"].sum().backward()
        return model.bundle.graph.connectivity("k.weight").to_dense(model.parameter("k.weight").grad) != 0

    assert matrix(allow_autapses=True).diag().all()
    assert torch.equal(matrix(), matrix(allow_autapses=True).fill_diagonal_(False))


def test_constants_are_shared_by_channel_or_by_cell():
    def voltage(bias_na):
        net, _ = start()
        maps = net.population("maps", shape=(3, 2, 2), neuron=snn.LeakyIntegrator(bias_na=bias_na))
        net.output("v", maps.voltage)
        return snn.Model(snn.compile(net), backend="reference")({"x": frames()}).outputs["v"][-1, 0]

    unit, channels, cells = voltage(1.0), torch.tensor([1.0, 2.0, 4.0]), 2.0 ** torch.arange(12)
    for given in (channels, channels.view(3, 1, 1), snn.Learnable(channels)):
        torch.testing.assert_close(voltage(given), unit * channels.view(3, 1, 1))
    for given in (cells, cells.view(3, 2, 2), snn.Learnable(cells)):
        torch.testing.assert_close(voltage(given), unit * cells.view(3, 2, 2))
    parameters = snn.compile(small_network()).graph.parameters
    assert parameters["maps.tau_mem"].shape == parameters["conv.bias"].shape == (3,)


def test_dense_and_sparse_projections_flatten_in_c_order_and_add_their_bias():
    net, source = start()
    h, layer = net.population("h", shape=(2, 2), neuron=snn.LIF()), torch.nn.Linear(84, 4)
    edges = snn.Edges([0, 43, 83], [3, 1, 0])
    dense = net.connect(source, h.excitatory, name="d", synapse=snn.Delta(), weight=layer.weight.T, bias=layer.bias)
    for name in "ab":  # equal synapses, which only a bias keeps apart
        net.connect(source, h.excitatory, name=name, synapse=snn.Delta(), connectivity=edges, weight=2.0, bias=[1, 3])
    model, x = snn.Model(snn.compile(net), backend="reference"), frames()
    run = model({"x": x}, record=[dense.jump, "b.jump"])
    torch.testing.assert_close(run.recordings["d.jump"].flatten(2), layer(x.flatten(2).float()))
    assert torch.equal(run.recordings["b.jump"][:, :, 0, 1], 2 * x[:, :, 1, 0, 1] + 1.0)
    assert (
        not model({"x": x}, record=["b.jump"], interventions=[snn.ScaleProjection("b", 0)]).recordings["b.jump"].any()
    )


def test_a_projection_that_is_not_trainable_freezes_its_weight_and_bias():
    model = snn.Model(snn.compile(small_network(trainable=False, bias=True)))
    assert {name for name, value in model.named_parameters() if not value.requires_grad} == {"loop:weight", "loop:bias"}


@pytest.mark.parametrize("operation", ["max", "sum", "mean"])
@pytest.mark.parametrize("neuron", ["LIF", "Leaky", "IF"])
def test_default_weights_fire_through_five_layers(neuron, operation):
    net, signal = start((2, 16, 16))
    for i in range(5):
        maps = net.population(f"maps{i}", shape=(8, *signal.cell_shape[1:]), neuron=getattr(snn, neuron)())
        net.connect(
            signal, maps.excitatory, name=f"conv{i}", synapse=snn.Delta(), connectivity=snn.Conv2d(3, padding=1)
        )
        signal = snn.ops.pool(maps.spikes, size=2, operation=operation, name=f"pool{i}") if i % 2 else maps.spikes
    model = snn.Model(snn.compile(net), backend="reference")
    with torch.no_grad():
        counts = model({"x": frames((2, 16, 16), steps=60, density=0.025)}, count=list(net.populations)).counts
    assert all(5 < count.mean() / 0.06 < 250 for count in counts.values()), [
        count.mean() / 0.06 for count in counts.values()
    ]


@pytest.mark.parametrize(
    ("target", "keywords", "message"),
    [
        ((3, 5, 5), {}, r"'k'.*\(2, 7, 6\) needs a target of shape \(3, 5, 4\), got \(3, 5, 5\)"),
        ((60,), {}, r"\(channels, 5, 4\), got \(60,\)"),
        ((3, 5, 4), {"connectivity": snn.Conv2d(3, stride=2)}, r"stride=2.*\(3, 3, 2\), got \(3, 5, 4\)"),
        ((3, 5, 4), {"connectivity": snn.Conv2d(9, padding=1)}, r"covers 9 x 9.*\(2, 7, 6\), or 9 x 8"),
        ((3, 5, 4), {"connectivity": snn.Conv2d(3, groups=2)}, "groups=2 must divide.*2 and 3"),
        ((3, 5, 4), {"weight": np.ones((2, 3, 3, 3))}, r"\(3, 2, 3, 3\), as \[out, in.*got \(2, 3, 3, 3\)"),
        ((3, 5, 4), {"bias": np.ones(4)}, "bias of projection 'k' has shape \\(4,\\)"),
        ((3, 5, 4), {"bias": 1 * snn.nA}, "bias of projection 'k': expected a voltage"),
        ((3, 5, 4), {"bias": float("nan")}, "finite"),
        ((3, 5, 4), {"trainable": "no"}, "True or False"),
        ((3, 5, 4), {"p": 0.5}, "only one of"),
        ((3, 5, 4), {"delay": snn.Uniform(1 * ms, 2 * ms)}, "one fixed time"),
        ((3, 5, 4), {"delay": snn.Learnable(1 * ms, high=2 * ms)}, "one fixed time"),
    ],
)
def test_a_convolution_that_does_not_fit_is_refused(target, keywords, message):
    net, x = start()
    maps = net.population("maps", shape=target, neuron=snn.LIF())
    with pytest.raises(SnnError, match=message):
        net.connect(x, maps.excitatory, name="k", synapse=snn.Delta(), **{"connectivity": snn.Conv2d(3)} | keywords)
    assert not net.projections and not net.parameters


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda net, x: snn.Conv2d(0), "kernel_size.*positive"),
        (lambda net, x: snn.Conv2d(3, stride=(1, 2, 3)), r"stride.*\(1, 2, 3\)"),
        (lambda net, x: snn.Conv2d(2, padding="same"), "odd span"),
        (lambda net, x: snn.Conv2d(3, strides=2), "did you mean 'stride'"),
        (lambda net, x: net.input("y", shape=("batch", 2, 7, 6), signal_type="spikes"), r"'time'.*got \('batch'"),
        (lambda net, x: net.population("p", neuron=snn.LIF()), "size=, or shape="),
        (lambda net, x: net.population("p", size=5, shape=(2, 3), neuron=snn.LIF()), "6 cells, but size is 5"),
        (lambda net, x: net.population("p", shape=(2, 0, 3), neuron=snn.LIF()), "positive"),
        (
            lambda net, x: net.population("p", shape=(2, 3, 3), neuron=snn.LIF(bias_na=[1, 2, 3])),
            r"bias_na.*\(2, 3, 3\)",
        ),
        (lambda net, x: snn.ops.pool(x, size=7, operation="max", name="p"), r"7 x 7.*\(2, 7, 6\)"),
        (lambda net, x: snn.ops.pool(x, size=2, operation="avg", name="p"), "'mean', got 'avg'"),
        (
            lambda net, x: snn.ops.pool(snn.ops.linear(x, size=4, name="l"), size=2, operation="max", name="p"),
            r"got \(4,\)",
        ),
    ],
)
def test_bad_shapes_and_windows_are_refused(declare, message):
    with pytest.raises(SnnError, match=message):
        declare(*start())


@pytest.mark.parametrize("shape", [(2, 2, 7, 6), (6, 2, 84), (6, 2, 7, 6, 2)])
def test_an_input_of_another_shape_is_refused(shape):
    with pytest.raises(SnnError, match=r"expected shape \('time', 'batch', 2, 7, 6\).*got"):
        snn.Model(snn.compile(small_network()))({"x": torch.zeros(shape)})
