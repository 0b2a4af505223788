"""Dropout on projections, the maximum over time, and a surrogate slope that changes between calls."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snn
from snn import ms


def spikes(steps=24, batch=3, width=6, seed=0):
    return torch.rand(steps, batch, width, generator=torch.Generator().manual_seed(seed)) < 0.4


def recurrent(dropout=0.3, **loop):
    net = snn.Network("recurrent", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 6), signal_type="spikes")
    h = net.population("h", size=8, neuron=snn.Leaky(beta=0.9))
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), dropout=dropout)
    net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), dropout=dropout, **loop)
    net.output("y", snn.readouts.MaxVoltage(source=h.spikes, classes=2, name="out"))
    return snn.compile(net)


def value_and_gradients(model, x, **options):
    y = model({"x": x}, **options).outputs["y"]
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


def test_each_source_is_dropped_at_each_step_and_the_mean_is_kept():
    net = snn.Network("copy", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 50), signal_type="spikes")
    a, b = (net.population(name, size=50, neuron=snn.IF()) for name in "ab")
    each = {"synapse": snn.Direct(), "connectivity": snn.OneToOne()}
    net.connect(x, a.excitatory, name="x_a", weight=2.0, synapse=snn.Delta(), connectivity=snn.OneToOne())
    net.expose(net.connect(x, b.excitatory, name="input", weight=1.0, dropout=0.25, **each), name="input")
    net.expose(net.connect(a.spikes, b.excitatory, name="cells", weight=1.0, dropout=0.25, **each), name="cells")
    model, ones = snn.Model(snn.compile(net)), {"x": torch.ones(100, 4, 50, dtype=torch.bool)}
    first, second = model(ones, seed=1).recordings.values()
    assert not torch.equal(first, second)
    for arrived in first, second:
        assert arrived.unique().tolist() == pytest.approx([0, 4 / 3])
        assert arrived.mean().item() == pytest.approx(1, abs=0.02)
        assert all((arrived.std(axis) > 0).float().mean() > 0.6 for axis in range(3))
    assert all((arrived == 1).all() for arrived in model.eval()(ones).recordings.values())
    result = snn.simulate(snn.ExecutionSpec(bundle=model.bundle, inputs=ones))
    assert (result.recordings["cells"] == 1).all()


@pytest.mark.parametrize(
    "loop", [{}, {"connectivity": snn.FixedIndegree(3), "delay": snn.Learnable(2.5 * ms, high=4 * ms)}]
)
def test_backends_agree_and_a_split_run_equals_the_whole(backend, loop):
    bundle, x = recurrent(**loop), spikes(8)
    model = snn.Model(bundle, backend=backend)
    expected = value_and_gradients(snn.Model(bundle, backend="reference"), x, seed=5)
    torch.testing.assert_close(value_and_gradients(model, x, seed=5), expected)
    first = model({"x": x[:5]}, seed=5)
    second = model({"x": x[5:]}, first.state, seed=5)
    torch.testing.assert_close(torch.maximum(first.outputs["y"], second.outputs["y"]), expected[0])
    assert model.eval()({"x": x[:1]}, first.state).state.completed_steps == 6


def test_evaluation_equals_the_network_without_dropout():
    x = spikes()
    plain = value_and_gradients(snn.Model(recurrent(0.0)), x)
    torch.testing.assert_close(value_and_gradients(snn.Model(recurrent()).eval(), x), plain)


def test_masks_are_new_in_each_call_and_the_same_when_computed_again():
    model, x = snn.Model(recurrent()), spikes()
    assert len({model({"x": x}).outputs["y"].sum().item() for _ in range(6)}) == 6  # the later calls are captured
    torch.manual_seed(3)
    expected = value_and_gradients(model, x)
    torch.manual_seed(3)
    torch.testing.assert_close(value_and_gradients(snn.Model(model.bundle, memory_budget=1), x), expected)
    torch.manual_seed(3)
    y = checkpoint(lambda: model({"x": x}).outputs["y"], use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), list(model.parameters())), expected[1:])


@pytest.mark.parametrize("dropout", [1, -0.1, float("nan"), "half"])
def test_a_bad_chance_is_refused_by_name(dropout):
    with pytest.raises(snn.SnnError, match="dropout of projection 'x_h'"):
        recurrent(dropout)


def test_the_maximum_over_time_is_pytorchs(backend):
    net = snn.Network("peaks", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 6), signal_type="continuous")
    valid = net.input("valid", shape=("time", "batch"), signal_type="mask")
    cells = net.population("cells", size=6, neuron=snn.LeakyIntegrator())
    net.connect(x, cells.excitatory, name="x_cells", synapse=snn.Delta(), weight=torch.eye(6))
    linear = snn.ops.linear(x, size=3, name="linear")
    sources = {"x": x, "v": cells.voltage, "linear": linear, "sum": snn.ops.cumulative_sum(x, name="sum")}
    for name, source in sources.items():
        net.output(name, snn.ops.reduce(source, operation="max", over="time", name=f"max_{name}", mask=valid))
        net.expose(source, name=name)
    model = snn.Model(snn.compile(net), backend=backend)
    values = (torch.randn(9, 3, 6, generator=torch.Generator().manual_seed(0)) - 3).requires_grad_()
    inputs = {"x": values, "valid": torch.arange(9)[:, None] >= torch.tensor([0, 4, 8])}
    run = model(inputs, model(inputs).state.detach())
    expected = {k: v.masked_fill(~inputs["valid"][..., None], -torch.inf).max(0)[0] for k, v in run.recordings.items()}
    torch.testing.assert_close(run.outputs, expected)
    gradients = [
        torch.autograd.grad(sum(y.sum() for y in found.values()), [values, *model.parameters()], retain_graph=True)
        for found in (run.outputs, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_a_new_slope_acts_as_a_new_surrogate_and_traces_nothing(monkeypatch):
    bundle, x, slopes = recurrent(0.0), spikes(), (1.0, 2.0, 3.0, 5.0, 8.0)
    expected = [
        value_and_gradients(snn.Model(bundle, backend="reference", surrogate=snn.FastSigmoid(slope=slope)), x)
        for slope in slopes
    ]
    model = snn.Model(bundle, surrogate=snn.FastSigmoid(slope=4.0))
    for slope, wanted in zip(slopes, expected, strict=True):
        model.slope_factor = slope / 4
        torch.testing.assert_close(value_and_gradients(model, x), wanted)
        monkeypatch.setattr("snn.kernels.fused.schedule.trace", None)
    with pytest.raises(snn.SnnError, match="slope_factor: expected a positive"):
        model.slope_factor = 0
