"""Plasticity against closed forms and plain loops over spikes, and with what users combine it with."""

import copy
import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch

import snn
from tests.core.taught import inputs, taught, trains

RULE = snn.STDP(a_plus=0.02, a_minus=0.03, w_max=1.0, tau_pre=10 * snn.ms, tau_post=30 * snn.ms)
BOTH = pytest.mark.parametrize("backend", ["reference", "cpu"])


def model_of(net, backend="cpu"):
    return snn.Model(snn.compile(net), backend=backend)


@BOTH
@pytest.mark.parametrize(("dt_ms", "delay_ms"), [(1.0, 0), (0.1, 0), (0.1, 2.5)])
def test_the_window_has_its_closed_form(dt_ms, delay_ms, backend):
    """Each sample holds one pair of spikes. The lag counts from when the source's spike arrives."""
    lags = np.array([-20, -5, -dt_ms, 0, dt_ms, 5, 20])
    pre, post = np.zeros((2, round(45 / dt_ms), len(lags), 1), bool)
    pre[round((22 - delay_ms) / dt_ms)] = True
    post[np.rint((22 + lags) / dt_ms).astype(int), range(len(lags))] = True
    model = model_of(taught(1, 1, dt_ms, plasticity=RULE, weight=0.5, delay=delay_ms * snn.ms), backend)
    change = model(inputs(pre, post)).state["k.weight"].flatten() - 0.5
    expected = np.where(lags >= 0, 0.02 * np.exp(-lags / 10), -0.03 * np.exp(lags / 30))
    np.testing.assert_allclose(change, expected, rtol=1e-4)


class Triplet(snn.Plasticity, name="test_triplet"):
    """Pfister and Gerstner's minimal rule, scaled by a reward, with a trace that only remembers the last spike."""

    rise: float = snn.constant(0.01, "weight")
    tau_slow: snn.Quantity = snn.constant(40 * snn.ms)

    def source_traces(self, c):
        return {"pair": 17.0}

    def target_traces(self, c):
        return {"pair": 34.0, "slow": c.tau_slow}

    def after_spikes(self, name, trace, spikes, c):
        return torch.where(spikes > 0, 1.0, trace) if name == "slow" else trace + spikes

    def on_source_spike(self, weight, source, target, c):
        return weight - 0.007 * target.pair

    def on_target_spike(self, weight, source, target, c):
        return weight + c.rise * source.pair * target.slow * target.modulator


def triplet_by_hand(pre, post, reward, delay):
    arrivals, spikes = np.flatnonzero(pre) + delay, np.flatnonzero(post)
    weight = -sum(0.007 * np.exp((spikes[spikes < t] - t) / 34).sum() for t in arrivals[arrivals < len(pre)])
    for last, t in pairwise(spikes):
        weight += 0.01 * np.exp((arrivals[arrivals <= t] - t) / 17).sum() * math.exp((last - t) / 40) * reward[t]
    return weight


def test_a_users_triplet_rule_with_a_reward(backend, device):
    steps = 20 if backend == "triton" else 200
    (pre, post), reward = trains(0, steps, 2, 2, chance=0.25), np.random.default_rng(1).normal(size=steps)
    delays = np.array([[0, 3], [1, 2]])
    net = taught(2, 2, modulated=True, plasticity=Triplet(), weight=0.0, delay=delays * snn.ms)
    given = inputs(pre, post, device) | {"reward": torch.tensor(reward, device=device).float().view(-1, 1, 1)}
    found = model_of(net, backend).to(device)(given).state["k.weight"][0].cpu()
    expected = [[triplet_by_hand(pre[:, i], post[:, j], reward, delays[i, j]) for j in range(2)] for i in range(2)]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def circuit(**keywords):
    """A driven E/I circuit with plastic, delayed and depressing connections between slices."""
    net = snn.Network("circuit", dt=0.5 * snn.ms)
    cells = net.population("cells", size=60, neuron=snn.COBA_LIF())
    e, i = cells[:48], cells[48:]
    net.poisson(cells.excitatory, name="drive", sources=100, rate=40 * snn.Hz, weight=4 * snn.nS, synapse=snn.AMPA())
    rule = snn.InhibitorySTDP(rate=0.2 * snn.nS, w_max=20 * snn.nS)
    sparse = {"connectivity": snn.FixedProbability(0.3), "delay": snn.Uniform(0.5 * snn.ms, 3 * snn.ms)}
    net.connect(i.spikes, e.inhibitory, name="ie", synapse=snn.GABA(), weight=2 * snn.nS, plasticity=rule, **sparse)
    rule = snn.STDP(a_plus=0.05 * snn.nS, a_minus=0.05 * snn.nS, w_max=2 * snn.nS)
    keywords = {"plasticity": rule, "short_term": snn.TsodyksMarkram(tau_fac=50 * snn.ms)} | keywords
    net.connect(e.spikes, e.excitatory, name="ee", synapse=snn.AMPA(), weight=1 * snn.nS, p=0.2, **keywords)
    net.expose(cells.spikes)
    return net


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@BOTH
def test_a_run_that_is_saved_and_continued_equals_the_whole(backend, tmp_path):
    model, every = model_of(circuit(), backend), {"weights_every": 20 * snn.ms, "batch": 2}
    whole = model({}, steps=200, seed=3, **every)
    first = model({}, steps=70, seed=3, **every)
    snn.save_runtime_state(tmp_path / "state.npz", first.state)
    model.bundle.write(tmp_path / "bundle")
    again = snn.Model(snn.load_bundle(tmp_path / "bundle"), backend=backend)
    second = again({}, snn.load_runtime_state(tmp_path / "state.npz"), steps=130, **every)
    assert_same(second.state, whole.state)
    for name in ("ie.weight", "ee.weight"):
        samples = whole.weights[name]
        assert samples.times_ms.tolist() == [20, 40, 60, 80, 100]
        assert torch.equal(torch.cat([first.weights[name].values, second.weights[name].values]), samples.values)
        assert torch.equal(samples.values[-1], whole.state[name])
        assert not torch.equal(*whole.state[name]), "each sample has its own noise, and so its own weights"
        assert not whole.state[name][:, model.parameter(name) == 0].any(), "a mask's absent connections stay absent"


def test_slices_and_depression_leave_the_rule_as_it_is_between_fixed_trains():
    model = model_of(circuit())
    run = model({}, steps=200, seed=0)
    spikes = run.recordings["cells_spikes"][:, 0, :48]
    rule = snn.STDP(a_plus=5e-5, a_minus=5e-5, w_max=2e-3)
    start = model.parameter("ee.weight")
    plain = model_of(taught(48, 48, 0.5, plasticity=rule, weight=start, mask=start > 0, delay=0.5 * snn.ms))
    torch.testing.assert_close(
        run.state["ee.weight"], plain(inputs(spikes, spikes)).state["k.weight"], rtol=1e-5, atol=0
    )
    assert spikes.sum() > 100


@BOTH
def test_frozen_weights_act_as_static_ones(backend):
    model = model_of(circuit(), backend)
    learned = model({}, steps=100, seed=0).state
    frozen = [snn.FreezeWeights("ie"), snn.FreezeWeights("ee")]
    later = model({}, learned, steps=50, interventions=frozen).state
    assert torch.equal(later["ie.weight"], learned["ie.weight"]) and not torch.equal(
        later["ie.target.trace"], learned["ie.target.trace"]
    )

    model.adopt_weights(learned)
    assert torch.equal(model.parameter("ee.weight"), learned["ee.weight"][0])
    static = model_of(circuit(plasticity=None), backend)
    static.load_weights(model.weights())
    found = model({}, steps=40, seed=1, interventions=frozen)
    expected = static({}, steps=40, seed=1, interventions=frozen[:1])
    torch.testing.assert_close(found.state["cells.voltage"], expected.state["cells.voltage"].detach())


def test_a_reset_sample_starts_from_the_models_weights():
    model = model_of(taught(3, 2, plasticity=RULE, short_term=snn.TsodyksMarkram(), weight=0.5, delay=2 * snn.ms))
    given = inputs(*trains(0, 30, (2, 3), (2, 2), chance=0.3))
    first = model(given).state
    second = model(given, model.reset_state(first, [1])).state
    assert_same({k: x[1] for k, x in second.items()}, {k: x[1] for k, x in first.items()})
    assert not torch.equal(second["k.weight"][0], first["k.weight"][0])
    with pytest.raises(snn.SnnError, match="each of the state's 2 samples has its own weights"):
        model.adopt_weights(second)


def test_copies_doubles_and_inference_mode_agree():
    model, given = model_of(taught(3, 2, plasticity=RULE), "auto"), inputs(*trains(0, 30, 3, 2, chance=0.3))
    with torch.inference_mode():
        expected = model(given).state["k.weight"]
    for twin in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double()):
        torch.testing.assert_close(twin(given).state["k.weight"].float(), expected)


LEARNING_RATE = [0.25]


class Counting(snn.Plasticity, name="test_counting"):
    def on_source_spike(self, weight, source, target, c):
        return weight + LEARNING_RATE[0] * source.spikes


def test_a_rule_follows_a_python_variable_counts_each_spike_and_keeps_its_constraint(monkeypatch):
    model = model_of(taught(1, 1, plasticity=Counting(), weight=1.0, constraint=snn.NonNegative()))
    given = inputs(np.array([[2], [0], [1]], np.uint8), np.zeros((3, 1), bool))
    for rate, expected in (0.25, 1.75), (0.5, 2.5), (-3.0, 0.0):
        monkeypatch.setitem(globals(), "LEARNING_RATE", [rate])
        assert model(given).state["k.weight"].item() == expected


@BOTH
def test_a_readout_of_a_plastic_layer_trains_but_what_feeds_it_is_refused(backend):
    net = taught(3, 2, plasticity=RULE)
    net.output("y", snn.readouts.SpikeCount(source=net.populations["post"].spikes, classes=2, name="out"))
    model, given = model_of(net, backend), inputs(*trains(0, 30, 3, 2, chance=0.3))
    model(given).outputs["y"].sum().backward()
    assert [name for name in model.weights() if model.parameter(name).grad is not None] == ["out_projection.weight"]
    model.parameter("teach_post.weight").requires_grad_()
    with pytest.raises(snn.SnnError, match=r"plastic projection 'k', but the weight of 'teach_post' requires"):
        model(given).outputs["y"].sum().backward()


@pytest.mark.parametrize("relayed", [False, True])
def test_short_term_constants_get_the_gradient_of_finite_differences(relayed, backend, device):
    def total(backend, dtype=torch.float32, device="cpu", **shifts):
        start = {"U": 0.2, "tau_rec": 30 * snn.ms, "tau_fac": 20 * snn.ms}
        short_term = snn.TsodyksMarkram(**{name: snn.Learnable(value) for name, value in start.items()})
        model = model_of(taught(3, 2, relayed=relayed, short_term=short_term, weight=1.0), backend).to(device, dtype)
        for name, shift in shifts.items():
            model.parameter(f"k.{name}").data[0] += shift
        return model, model(inputs(*trains(0, 25, 3, 2, chance=0.4), device), record=["k.jump"]).recordings[
            "k.jump"
        ].sum()

    model, loss = total(backend, device=device)
    loss.backward()
    for name in ("U", "tau_rec", "tau_fac"):
        up, down = (total("reference", torch.float64, **{name: shift})[1].item() for shift in (1e-6, -1e-6))
        assert model.parameter(f"k.{name}").grad[0].item() == pytest.approx((up - down) / 2e-6, rel=1e-4)


def test_short_term_plasticity_that_does_nothing_changes_no_kind_of_projection():
    """With U = 1 and instant recovery, every spike is delivered whole."""

    def results(short_term):
        net = snn.Network("kinds", dt=1 * snn.ms)
        x = net.input("x", shape=("time", "batch", 2, 6, 6), signal_type="spikes")
        maps = net.population("maps", shape=(3, 4, 4), neuron=snn.Leaky(beta=0.5))
        h = net.population("h", size=5, neuron=snn.Leaky(beta=0.5))
        pooled = snn.ops.pool(maps.spikes, size=2, operation="max", name="pooled")
        shared = {"synapse": snn.Delta(), "short_term": short_term, "weight": snn.Normal(0.3, 0.2, scaling="direct")}
        net.connect(x, maps.excitatory, name="conv", connectivity=snn.Conv2d(3), **shared)
        net.connect(pooled, h.excitatory, name="dropped", dropout=0.3, delay=2 * snn.ms, **shared)
        net.connect(x, h.inhibitory, name="thinned", dropout=0.8, **shared)
        net.connect(
            maps[0].spikes, h.excitatory, name="late", delay=snn.Learnable(1.5 * snn.ms, high=3 * snn.ms), **shared
        )
        for name in "ab":  # these share a synapse
            net.connect(maps.spikes, h.excitatory, name=name, connectivity=snn.FixedIndegree(2), **shared)
        model, given = model_of(net), {"x": torch.rand(8, 2, 2, 6, 6, generator=torch.Generator().manual_seed(0)) < 0.2}
        state = model.reset_state(model(given, seed=0, record="full").state, [0])
        return model(given, state, seed=1, record="full").recordings

    found = results(snn.TsodyksMarkram(U=1.0, tau_rec=1 * snn.us))
    torch.testing.assert_close(found, results(None))
    assert all(x.any() for x in found.values())


def test_slow_recovery_has_its_closed_form_in_float32():
    pre = np.zeros((40_001, 1), bool)
    pre[[0, 8000, 40_000]] = True
    model = model_of(taught(1, 1, 0.1, short_term=snn.TsodyksMarkram(U=0.9), weight=1.0))
    found = model(inputs(pre, pre & False), record=["k.jump"]).recordings["k.jump"].detach().flatten()[pre[:, 0]]
    second = 1 - 0.9 * math.exp(-1)
    np.testing.assert_allclose(found, 0.9 * np.array([1, second, 1 - (1 - 0.1 * second) * math.exp(-4)]), rtol=2e-5)


class Sorting(snn.Plasticity, name="test_sorting"):
    def on_target_spike(self, weight, source, target, c):
        return weight / weight.sum()


class Misspelt(snn.STDP, name="test_misspelt"):
    def on_target_spike(self, weight, source, target, c):
        return weight + source.trase


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"plasticity": snn.AMPA()}, "projection 'k': plasticity must be a rule"),
        ({"plasticity": snn.STDP(a_plus=1 * snn.nS, a_minus=0, w_max=1)}, r"a_plus=\) of projection 'k'.* a voltage"),
        ({"plasticity": RULE, "weight": 1.5}, "projection 'k' spans 1.5 to 1.5, outside"),
        ({"plasticity": RULE, "dropout": 0.1}, "cannot be combined with dropout"),
        ({"plasticity": RULE, "delay": snn.Learnable(1 * snn.ms, high=3 * snn.ms)}, "learned delays"),
        ({"plasticity": RULE, "modulated": True}, "no plasticity rule that reads target.modulator"),
        ({"plasticity": Triplet()}, "Triplet reads target.modulator, so it needs modulator="),
        ({"plasticity": Misspelt(a_plus=1, a_minus=1, w_max=1)}, "the source has no 'trase'; it has trace"),
        ({"plasticity": Sorting()}, r"k \(its plasticity rule\)' uses the operation sum"),
        ({"short_term": snn.TsodyksMarkram(U=[0.1, 0.2])}, "projection 'k': U"),
    ],
)
def test_bad_projections_are_refused_by_name(keywords, message):
    with pytest.raises(snn.SnnError, match=message):
        model_of(taught(3, 2, **keywords))(inputs(*trains(0, 3, 3, 2)))


def test_bad_constants_and_calls_are_refused():
    with pytest.raises(snn.SnnError, match=r"STDP\(a_minus=\): expected a non-negative"):
        snn.STDP(a_plus=0.1, a_minus=-0.1 * snn.nS, w_max=1)
    with pytest.raises(snn.SnnError, match="one fixed number"):
        snn.STDP(a_plus=[0.1, 0.2], a_minus=0.1, w_max=1)
    model, given = model_of(taught(3, 2, plasticity=RULE)), inputs(*trains(0, 3, 3, 2))
    for keywords, message in [
        ({"interventions": [snn.FreezeWeights("teach_post")]}, r"one of the plastic projections \['k'\]"),
        ({"weights_every": 0.1 * snn.ms}, "at least one step"),
        ({"weights_every": 5}, "a time with its unit"),
        ({"state": model_of(taught(3, 2, plasticity=RULE, p=0.5))(given).state}, "another network"),
    ]:
        with pytest.raises(snn.SnnError, match=message):
            model(given, **keywords)
