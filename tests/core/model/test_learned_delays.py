"""Learnable delays: their gradients, bounds, smoothing and rounding, and a task that needs them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import snn
from snn import Learnable, SnnError, ms
from tests.core.networks import assert_agree, observed, spikes, start

SOURCES, TARGETS, LONGEST = 6, 5, 7
WIRINGS = {
    "dense": {},
    "masked": {"p": 0.6},
    "sparse": {"connectivity": snn.Edges([5, 0, 3, 3, 1, 3], [2, 4, 1, 1, 0, 4])},
}


def probe(delay, dt=1.0, signal_type="spikes", **keywords):
    """Outputs what arrives through one projection."""
    net, x = start(SOURCES, dt, signal_type)
    h = net.population("h", size=TARGETS, neuron=snn.LeakyIntegrator())
    keywords = {"weight": snn.Normal(0, 1, scaling="direct")} | keywords
    net.output("arrived", net.connect(x, h.excitatory, name="k", synapse=snn.Delta(), delay=delay, **keywords))
    return snn.compile(net)


def recurrent(forward, loop, dt=1.0):
    net, x = start(SOURCES, dt)
    h = net.population("h", size=TARGETS, neuron=snn.LIF(tau_mem=20 * net.dt))
    net.connect(
        x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=snn.Normal(5 * snn.mV, 4 * snn.mV), delay=forward
    )
    net.connect(
        h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), weight=snn.Normal(0 * snn.mV, 4 * snn.mV), delay=loop
    )
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=3, name="out"))
    net.expose(h.spikes, h.voltage)
    return snn.compile(net)


def drawn(dt=1.0):
    return Learnable(snn.Uniform(0 * ms, LONGEST * dt * ms), high=LONGEST * dt * ms)


def two_tap_convolution(x, sources, targets, weights, steps):
    """Each connection puts `1 - f` and `f` of its weight on two taps of a causal `conv1d`."""
    whole = steps.detach().floor().long()
    kernel = torch.zeros(TARGETS, SOURCES, LONGEST + 2)
    for taps, share in ((whole, 1 - (steps - whole)), (whole + 1, steps - whole)):
        kernel = kernel.index_put((targets, sources, taps), weights * share, accumulate=True)
    return functional.conv1d(functional.pad(x.permute(1, 2, 0), (LONGEST + 1, 0)), kernel.flip(2)).permute(2, 0, 1)


@pytest.mark.parametrize("for_each", ["connection", "source"])
@pytest.mark.parametrize("wiring", WIRINGS)
def test_gradients_are_those_of_a_two_tap_convolution(wiring, for_each, backend, device):
    dt, rng = 0.5, np.random.default_rng(0)
    times = rng.uniform(0.7, LONGEST * dt, (SOURCES, TARGETS if for_each == "connection" else 1))
    bundle = probe(Learnable(times * ms, low=0.7 * ms, high=LONGEST * dt * ms), dt, **WIRINGS[wiring])
    model, x = snn.Model(bundle, backend=backend).to(device), spikes(16, density=0.3).float().requires_grad_()
    listed = model.connections("k")
    ends = listed.sources, listed.targets
    np.testing.assert_allclose(listed.delays_ms, np.broadcast_to(times, (SOURCES, TARGETS))[ends], rtol=1e-6)

    weight, delay = model.parameter("k.weight"), model.parameter("k.delay")
    weights, delays = (v.cpu() if v.dim() == 1 else v.cpu().expand(SOURCES, TARGETS)[ends] for v in (weight, delay))
    expected, actual = (
        two_tap_convolution(x, *ends, weights, delays / dt),
        model({"x": x.to(device)}).outputs["arrived"].cpu(),
    )
    torch.testing.assert_close(actual, expected)
    mixture = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (torch.autograd.grad(y, [weight, delay, x], mixture) for y in (actual, expected))
    assert theirs[1].any()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_backends_agree_on_a_smoothed_cycle(backend, device):
    bundle, x = recurrent(drawn(), drawn()), spikes(20, density=0.3)
    model, plain = snn.Model(bundle, backend=backend).to(device), snn.Model(bundle, backend="reference")
    model.delay_smoothing = plain.delay_smoothing = 1.5 * ms
    expected = observed(plain, {"x": x})
    assert expected["grad h_h.delay"].any()
    assert_agree(observed(model, {"x": x.to(device)}), expected)


def test_the_width_changes_between_repeated_calls_without_a_new_plan():
    bundle, x = recurrent(drawn(), drawn()), spikes(20, density=0.3)
    model, plain, plans = snn.Model(bundle), snn.Model(bundle, backend="reference"), set()
    for width in (3, 2, 1, 0.5, 0, 2):
        model.delay_smoothing = plain.delay_smoothing = width * ms
        assert_agree(observed(model, {"x": x}), observed(plain, {"x": x}))
        plans |= {plan for plan, _ in model._captured.values()}
    assert len(plans) == 1


@pytest.mark.parametrize("width_ms", [0.2, 1.0, 4.0])
def test_smoothing_keeps_the_area_and_has_the_width_as_its_standard_deviation(width_ms):
    model = snn.Model(probe(Learnable(1 * ms, high=3 * ms), dt=0.5, weight=1.0), backend="reference")
    model.delay_smoothing = width_ms * ms
    x, times = torch.zeros(150, 1, SOURCES), 0.5 * torch.arange(150)
    x[0, 0, 0] = 1
    response = model({"x": x}).outputs["arrived"][:, 0, 0].detach()
    mean = response @ times
    assert response.sum() == pytest.approx(1, rel=1e-5) and not response[:2].any()
    assert (response @ (times - mean) ** 2).sqrt() == pytest.approx(width_ms, rel=1e-4)
    assert 1 < mean < 1 + 3**0.5 * width_ms


def test_a_split_run_is_the_whole_run():
    model, x = snn.Model(recurrent(drawn(), drawn())), spikes(30, density=0.3)
    model.delay_smoothing = 2 * ms
    whole, second = model({"x": x}), model({"x": x[4:]}, model({"x": x[:4]}).state)
    assert whole.recordings["h_spikes"].any()
    assert torch.equal(second.recordings["h_spikes"], whole.recordings["h_spikes"][4:])
    torch.testing.assert_close(dict(second.state), dict(whole.state))


@pytest.mark.parametrize("dt", [1.0, 0.1, 0.3])
def test_rounded_delays_without_smoothing_are_fixed_delays_bit_for_bit(dt):
    model, x = snn.Model(recurrent(drawn(dt), drawn(dt), dt), backend="reference"), spikes(40, density=0.3)
    before = model.weights()
    model.round_delays_()
    after = model.weights()
    assert all((after[name] - value).abs().max() <= dt / 2 * ("delay" in name) for name, value in before.items())
    fixed = snn.Model(recurrent(after["x_h.delay"] * ms, after["h_h.delay"] * ms, dt), backend="reference")
    assert torch.equal(model.connections("h_h").delays_ms, fixed.connections("h_h").delays_ms)
    weights = {name: (value * 64).round() / 64 for name, value in fixed.weights().items()}  # so that sums are exact
    fixed.load_weights(weights)
    model.load_weights(after | weights)
    assert torch.equal(*(each({"x": x}).recordings["h_voltage"] for each in (model, fixed)))


def test_rounding_stays_within_the_bounds_and_gives_a_delay_for_each_source():
    times = np.array([[1.2], [1.5], [2.49], [3.1], [4.5], [4.7]])
    model = snn.Model(probe(Learnable(times * ms, low=1.2 * ms, high=4.7 * ms)))
    with pytest.raises(SnnError, match="round_delays_"):
        model.source_delays("k")
    model.round_delays_()
    assert model.source_delays("k").tolist() == [2, 2, 2, 3, 4, 4]
    assert snn.Model(probe(3 * ms)).source_delays("k").tolist() == [3] * SOURCES
    with pytest.raises(SnnError, match="source 0 differ"):
        snn.Model(probe(np.arange(30).reshape(6, 5) * ms)).source_delays("k")
    with pytest.raises(SnnError, match="no whole step"):
        snn.Model(probe(Learnable(1.5 * ms, low=1.2 * ms, high=1.7 * ms))).round_delays_()


def test_an_optimiser_keeps_delays_in_bounds_at_their_own_rate_and_without_decay():
    model, x = snn.Model(recurrent(drawn(0.5), drawn(0.5), 0.5), backend="reference"), spikes(20, density=0.3)
    assert model.parameter("h_h.delay").min() == 0.5  # on a cycle, one step
    weights, delays = model.parameter_groups()
    assert (len(weights["params"]), len(delays["params"]), delays["lr"], delays["weight_decay"]) == (3, 2, 0.05, 0)
    optimizer = torch.optim.AdamW(model.parameter_groups(delay_lr=100 * ms))
    model({"x": x}).recordings["h_voltage"].sum().backward()
    optimizer.step()
    assert [float(end) for end in model.parameter("x_h.delay").detach().aminmax()] == [0, 3.5]
    assert [float(end) for end in model.parameter("h_h.delay").detach().aminmax()] == [0.5, 3.5]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_delay_that_is_not_finite_shows_in_the_results(value):
    model = snn.Model(probe(drawn()))
    model.parameter("k.delay").data[0, 0] = value
    assert model({"x": spikes()}).outputs["arrived"].isnan().all()


@pytest.mark.parametrize(
    ("delay", "message"),
    [
        (Learnable(2 * ms), "'k'.*upper bound.*high=None"),
        (Learnable(2 * ms, low=3 * ms, high=3 * ms), "low < high.*3 and 3"),
        (Learnable(2 * ms, low=-1 * ms, high=3 * ms), "0 <= low"),
        (Learnable(5 * ms, high=3 * ms), "5 to 5 ms, outside its bounds, 0 to 3"),
        (Learnable(2, high=3 * ms), "with its unit"),
        (Learnable(2 * ms, high=3), "with its unit"),
        (Learnable(None, high=3 * ms), "starting times"),
        (Learnable(snn.Uniform(0, 3), high=3 * ms), "with their unit"),
        (Learnable(np.ones((5, 6)) * ms, high=3 * ms), r"\(6, 5\).*\(6, 1\).*got \(5, 6\)"),
        (Learnable(2 * ms, high=2e9 * ms), "SNN_MAX_GIB"),
    ],
)
def test_bad_learnable_delays_are_refused(delay, message):
    with pytest.raises(SnnError, match=message):
        probe(delay)


def test_other_misuses_are_refused():
    with pytest.raises(SnnError, match=r"'h_h.delay'.*must exceed 1 ms"):
        recurrent(None, Learnable(0.5 * ms, high=1 * ms))
    model = snn.Model(probe(drawn()))
    for width, message in ((-1 * ms, "non-negative"), (5, "with its unit")):
        with pytest.raises(SnnError, match=message):
            model.delay_smoothing = width
    with pytest.raises(SnnError, match="has none"):
        snn.Model(probe(2 * ms)).delay_smoothing = 1 * ms
    with pytest.raises(SnnError, match="another network"):
        model({"x": spikes()}, snn.Model(probe(Learnable(1 * ms, high=3 * ms)))({"x": spikes()}).state)


CHANNELS, CLASSES, SPAN, STRAYS, STEPS, UPDATES = 16, 20, 20, 2, 80, 400


def coincidence_task(samples, seed):
    """A class is a lag for each channel's spike. A sample shifts the pattern, jitters it, and adds stray spikes."""
    lags = np.random.default_rng(0).integers(0, SPAN + 1, (CLASSES, CHANNELS))
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=samples)
    steps = lags[labels] + rng.integers(1, 11, (samples, 1)) + rng.choice([-1, 0, 0, 0, 1], (samples, CHANNELS))
    x = torch.zeros(STEPS, samples, CHANNELS)
    x[steps, np.arange(samples)[:, None], np.arange(CHANNELS)] = 1
    x[rng.integers(0, SPAN + 12, (STRAYS, samples, CHANNELS)), np.arange(samples)[:, None], np.arange(CHANNELS)] = 1
    return x, torch.from_numpy(labels)


def coincidence_accuracy(learn, seed=0):
    """The held-out accuracy of one fast membrane a class, scored by its peak, after training `learn` alone."""
    net, x = start(CHANNELS)
    cells = net.population("cells", size=CLASSES, neuron=snn.LeakyIntegrator(tau=2 * ms))
    delay = Learnable(snn.Uniform(0 * ms, 30 * ms), high=30 * ms)
    net.connect(
        x, cells.excitatory, name="k", synapse=snn.Delta(), weight=1.0, delay=delay, trainable=learn == "weight"
    )
    net.output("v", cells.voltage)
    model = snn.Model(snn.compile(net), seed=seed)
    model.parameter("k.delay").requires_grad_(learn == "delay")
    optimizer = torch.optim.Adam(model.parameter_groups(), lr=0.02)
    for update in range(UPDATES):
        model.delay_smoothing = (10 if learn == "delay" else 0) * max(0, 1 - update / (0.75 * UPDATES)) * ms
        x, labels = coincidence_task(64, seed=2 + update)
        optimizer.zero_grad()
        functional.cross_entropy(model({"x": x}).outputs["v"].amax(0), labels).backward()
        optimizer.step()
    x, labels = coincidence_task(1000, seed=10**6)  # the settings were chosen on the samples of seed 1
    return (model({"x": x}).outputs["v"].amax(0).argmax(1) == labels).float().mean().item()


def test_delays_alone_learn_a_coincidence_task():
    """The control keeps the same random delays, and trains its weights instead, on the same batches."""
    assert coincidence_accuracy("delay") >= 0.95
    assert coincidence_accuracy("weight") < 0.6
