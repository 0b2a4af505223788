import inspect
import math

import pytest
import torch

import snn
from snn import SnnError, ms, ops, readouts
from tests.core.networks import reference, spikes, start

ALL = [getattr(readouts, name) for name in readouts.__all__ if name != "Readout"]


def read(kind, x, inputs=(), signal_type="spikes", **options):
    net, source = start(x.shape[-1], 0.5, signal_type)
    if inputs:
        options["mask"] = net.input("mask", shape=("time", "batch"), signal_type="mask")
    readout = net.output("y", kind(source=source, classes=3, name="r", **options))
    model = reference(net)
    return model({"x": x, **dict(inputs)}).outputs["y"], model.parameter(*readout.parameters)


@pytest.mark.parametrize("kind", ALL)
def test_a_readout_describes_its_signal_and_starts_from_a_random_draw(kind):
    net, x = start()
    readout = kind(source=x, classes=3, name="r", **({"duration": 0.03} if kind is readouts.SpikeRate else {}))
    assert readout.parameters == ("r_projection.weight",)
    assert readout.shape == (("time",) if kind is readouts.CumulativePotential else ()) + ("batch", 3)
    units = {"MeanVoltage": "mV", "FinalVoltage": "mV", "MaxVoltage": "mV", "SpikeRate": "Hz"}
    assert readout.unit == units.get(kind.__name__, "spike")
    assert reference(net).parameter("r_projection.weight").unique().numel() == 18


def test_mean_voltage_defaults_to_a_2_ms_membrane_and_non_negative_weights():
    defaults = inspect.signature(readouts.MeanVoltage).parameters
    assert (defaults["tau"].default, defaults["weight"].default) == (2 * ms, snn.Normal(1.0, 0.1))
    _, weight = read(readouts.MeanVoltage, spikes(), weight=snn.Normal(0, 1))
    assert weight.min() == 0


def test_final_voltage_remembers_earlier_spikes():
    x = spikes()
    x[-5:] = False
    y, weight = read(readouts.FinalVoltage, x)
    decay = math.exp(-0.5 / 20)
    kernel = (1 - decay) / 0.5 * decay ** torch.arange(29.0, -1, -1)
    torch.testing.assert_close(y, torch.einsum("t,tbn->bn", kernel, x.float()) @ weight)


def test_final_voltage_projects_the_last_step_of_any_other_source():
    x = spikes() * 0.3
    y, weight = read(readouts.FinalVoltage, x, signal_type="continuous")
    torch.testing.assert_close(y, x[-1] @ weight)


def test_spike_rate_does_not_change_with_the_duration():
    x = spikes(20)
    short, weight = read(readouts.SpikeRate, x, duration=0.01)
    long, _ = read(readouts.SpikeRate, x.repeat(3, 1, 1), duration=30 * ms)
    torch.testing.assert_close(short, x.float().sum(0) @ weight / 0.01)
    torch.testing.assert_close(long, short)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float64])
def test_a_masked_rate_counts_only_valid_steps(dtype):
    x, mask = spikes(), spikes(width=1, density=0.5, seed=3)
    y, weight = read(readouts.SpikeRate, x, {"mask": mask[..., 0].to(dtype)})
    torch.testing.assert_close(y, (x & mask).float().sum(0) @ weight / (mask.sum(0) * 0.0005))


def test_an_empty_window_is_refused():
    mask = torch.tensor([True, False]).expand(30, 2)
    with pytest.raises(SnnError, match=r"empty window: mask 'mask' has no valid step in samples \[1\]"):
        read(readouts.SpikeRate, spikes(), {"mask": mask})


def test_a_duration_that_the_run_does_not_have_is_refused():
    with pytest.raises(SnnError, match=r"'r' has a duration of 0\.2 s, but the run lasts 0\.015 s"):
        read(readouts.SpikeRate, spikes(), duration=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got neither"),
        ({"duration": 0.1, "mask": "mask"}, "ambiguous"),
        ({"duration": 0}, "positive number of seconds"),
        ({"duration": 3 * snn.mV}, "expected a time"),
        ({"mask": "x"}, "expected a 'mask' input"),
        ({"duration": 0.1, "window": "last"}, "window must be 'full'"),
        ({"duration": 0.1, "weight": torch.ones(3, 6)}, r"expected shape \(6, 3\).*transpose"),
        ({"duration": 0.1, "source": "analog"}, "expected a source of spikes"),
        ({"duration": 0.1, "clases": 2}, r"SpikeRate\('r'\): unknown keyword 'clases'"),
    ],
)
def test_a_malformed_rate_is_refused_and_leaves_nothing_behind(options, message):
    net, x = start()
    signals = {
        "x": x,
        "mask": net.input("mask", shape=("time", "batch"), signal_type="mask"),
        "analog": net.input("analog", shape=("time", "batch", 2), signal_type="continuous"),
    }
    options = {key: signals[value] if key in ("mask", "source") else value for key, value in options.items()}
    with pytest.raises(SnnError, match=message):
        readouts.SpikeRate(**{"source": x, "classes": 3, "name": "r"} | options)
    assert not net.operations and not net.parameters


def test_operations_compose():
    net, x = start(signal_type="continuous")
    mask = net.input("mask", shape=("time", "batch"), signal_type="mask")
    twice = ops.linear(ops.linear(x, size=4, name="a"), size=2, name="b", trainable=False)
    running = ops.cumulative_sum(twice, name="running")
    mean = ops.reduce(running, operation="mean", over="time", name="mean", mask=mask)
    for name, signal in {"x": x, "twice": twice, "last": ops.select_final(running, name="last")}.items():
        net.output(name, signal)
    net.output("head", ops.linear(mean, size=1, name="c"))
    model, values, valid = reference(net), spikes() * 0.7, spikes(width=1, density=0.5)
    run = model({"x": values, "mask": valid[..., 0]})

    a, b, c = (model.parameter(f"{name}.weight") for name in "abc")
    summed = (values @ a @ b).cumsum(0)
    expected = {
        "x": values,
        "twice": values @ a @ b,
        "last": summed[-1],
        "head": (summed * valid).sum(0) / valid.sum(0) @ c,
    }
    torch.testing.assert_close(run.outputs, expected)
    assert a.requires_grad and not b.requires_grad


def test_a_mean_over_a_long_run_does_not_drift():
    net, _ = start(1, 0.1)
    h = net.population("h", size=1, neuron=snn.LIF(resting_mv=-63.3))
    net.output("y", ops.reduce(h.voltage, operation="mean", over="time", name="mean"))
    run = snn.Model(snn.compile(net), backend="cpu")({"x": torch.zeros(1_000_000, 1, 1, dtype=torch.bool)})
    assert run.outputs["y"].item() == pytest.approx(-63.3, abs=1e-4)


def test_final_voltage_refuses_a_time_constant_that_it_would_not_use():
    _, x = start(signal_type="continuous")
    with pytest.raises(SnnError, match="readout 'r': tau applies only to a source of spikes"):
        readouts.FinalVoltage(source=x, classes=2, name="r", tau=5 * ms)
