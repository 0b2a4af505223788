"""Whole experiments as a user writes them, against theory."""

import numpy as np
import pytest
import torch

import snn
from snn import Hz, ms, mV, nA
from tests.core.taught import inputs, taught


def test_depression_passes_fast_changes_of_rate_and_damps_slow_ones():
    """For a small modulation, the mean-field response is U x0 (1 / tau + iw) / (1 / tau + U rate + iw)."""
    frequencies, cells = np.array([[0.5], [2.0], [8.0]]), 1000
    net = snn.Network("response", dt=1 * ms)
    source = net.population("source", size=cells, neuron=snn.IF(threshold=0.5, reset="hard"))
    rate = snn.Sinusoid(5 * Hz, frequencies * Hz, offset=20 * Hz)
    net.poisson(source.excitatory, name="events", sources=1, rate=rate, weight=1, synapse=snn.Delta())
    target = net.population("target", size=1, neuron=snn.LIF())
    depression = snn.TsodyksMarkram(U=0.5, tau_rec=800 * ms)
    net.connect(source.spikes, target.excitatory, name="k", synapse=snn.Delta(), weight=1.0, short_term=depression)
    with torch.no_grad():
        jumps = snn.Model(snn.compile(net))(steps=10 * snn.s, seed=0, record=["k.jump"]).recordings["k.jump"]

    iw, times_s = 2j * np.pi * frequencies[:, 0], np.arange(2000, 10_000)[:, None] / 1000
    measured = 2 * abs((jumps[2000:, :, 0].numpy() * np.exp(-iw * times_s)).mean(0))
    gain = 0.5 / (1 + 0.5 * 20 * 0.8) * abs((1 / 0.8 + iw) / (1 / 0.8 + 0.5 * 20 + iw))
    np.testing.assert_allclose(measured, cells * 5 / 1000 * gain, rtol=0.08)


class Rewarded(snn.Plasticity, name="test_rewarded_pairs"):
    def source_traces(self, c):
        return {"trace": 0.02 * snn.s}

    def on_target_spike(self, weight, source, target, c):
        return weight + source.trace * target.modulator


@pytest.mark.parametrize("channels", [1, 2])
def test_a_reward_acts_in_its_own_step_even_as_one_channel_of_an_input(channels):
    net = taught(1, 1, weight=0.0)
    rewards = net.input("rewards", shape=("time", "batch", channels), signal_type="continuous")
    pre, post = net.inputs["pre_teacher"].signal, net.populations["post"]
    net.connect(
        pre, post.excitatory, name="own", synapse=snn.Delta(), weight=0.0, plasticity=Rewarded(), modulator=rewards[0]
    )
    steps = torch.arange(8)[:, None]
    given = inputs(steps == 1, steps == 6) | {"rewards": steps[..., None].expand(-1, 1, channels).float()}
    weight = snn.Model(snn.compile(net), backend="reference")(given).state["own.weight"]
    assert weight.item() == pytest.approx(6 * np.exp(-5 / 20))


def test_a_run_lasts_a_time_and_its_spikes_are_selected_by_a_slice():
    net = snn.Network("cued", dt=0.5 * ms)
    e, other = (net.population(name, size=size, neuron=snn.LIF()) for name, size in (("e", 6), ("other", 5)))
    net.inject(e[2:4], 5 * nA, name="cue")
    model = snn.Model(snn.compile(net), backend="reference")
    run = model(steps=10.2 * ms, spike_times=[e])
    assert run.state.completed_steps == 20
    assert (run.spike_times["e"].select(cells=e[1:4]).rates_hz()[0] > 0).tolist() == [False, True, True]

    refusals = {
        r"other\[0:2\] is not a slice of a population of 6": lambda: run.spike_times["e"].select(cells=other[:2]),
        "steps: expected at least one step of 0.5 ms": lambda: model(steps=0.1 * ms),
        "steps: expected a time": lambda: model(steps=3 * mV),
        "got a port; leave out .excitatory": lambda: net.inject(e.excitatory, 1 * nA, name="wrong"),
        r"\.inhibitory, got population 'e'$": lambda: net.connect(e.spikes, e, name="wrong", synapse=snn.Delta()),
        "multiplicative": lambda: snn.STDP(a_plus=1, a_minus=1, w_max=1, multiplicative="no"),
    }
    for message, call in refusals.items():
        with pytest.raises(snn.SnnError, match=message):
            call()


def test_quantities_of_one_kind_divide_to_plain_numbers():
    assert 2 * snn.s / (0.5 * ms) == 4000
    assert ([1, 2] * snn.nS / snn.uS).tolist() == [0.001, 0.002]
    assert 3 * ms / 2 == 1.5 * ms
    with pytest.raises(snn.SnnError, match="divided by 1 mV: expected a voltage"):
        ms / mV


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("on_target_spike", lambda self, w, source, target, c: w.add_(source.trace), "nothing in place"),
        ("on_source_spike", lambda self, w, source, target, c: w - source.trace.clamp_(max=1), "nothing in place"),
        ("on_target_spike", lambda self, w, source, target, c: w + 1 if w < 3 else w, "only through torch.where"),
        ("after_spikes", lambda self, name, trace, spikes, c: 1.0, "the new trace as a tensor"),
    ],
)
def test_a_rule_in_brian2s_habits_is_refused_where_it_is_declared(method, body, message, monkeypatch):
    monkeypatch.setattr(Rewarded, method, body)
    with pytest.raises(snn.SnnError, match=f"Rewarded.{method} .*{message}"):
        taught(2, 2, plasticity=Rewarded(), modulated=True)
