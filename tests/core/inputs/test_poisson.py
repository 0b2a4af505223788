from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import snn
from snn.inputs.draws import BLOCK, bernoulli_events
from snn.inputs.streams import PoissonStream
from tests.core.inputs.support import graph


def resolve(g, *args, **keywords):
    return snn.resolve_poisson_input_bindings(g, bindings=[snn.PoissonInputBinding("x", *args, **keywords)])


def stream(chance, batch, width, steps, seed=0, epoch=0):
    return PoissonStream(
        np.broadcast_to(np.float32(chance), (batch, width)).copy(), np.arange(batch), steps, seed, epoch
    )


def drawn(*args, **keywords):
    source = stream(*args, **keywords)
    return source.read(0, source.steps, "cpu").numpy()


def test_a_fixed_rate_holds_at_any_timestep():
    for dt in (0.1, 1.0):
        resolved = resolve(graph(dt, x=50), round(1000 / dt), 8, (40.0,), 3)
        assert resolved.tensors["x"].sum() / 400 == pytest.approx(40, abs=1.3)  # 4 standard errors
    protocol, (row,) = resolved.protocol, resolved.protocol["inputs"]
    assert protocol["binding_schema"] == "tools/snnsim.poisson-input-binding/v1"
    assert protocol["seeds"] == {"execution": 0, "poisson": {"x": 3}}
    assert protocol["resolution"]["rate_selection"] == "per_presentation"
    assert (row["protocol"], row["selection"], row["realized_rates_hz"]) == ("fixed_rate", "constant", [40.0] * 8)


def test_categorical_rates_are_uniform_independent_and_recorded():
    rates = (0.0, 200.0, 1000.0)
    resolved = resolve(graph(), 100, 3000, rates, 1, categorical=True)
    (row,) = resolved.protocol["inputs"]
    realized = np.array(row["realized_rates_hz"])
    assert (row["protocol"], row["selection"]) == ("categorical_rate", "uniform_independent_per_presentation")
    np.testing.assert_allclose(resolved.tensors["x"].mean((0, 2)) * 1000, realized, atol=100)
    choice = np.searchsorted(rates, realized)
    assert stats.chisquare(np.bincount(choice[::2] * 3 + choice[1::2])).pvalue > 1e-3


def test_the_seed_alone_decides_and_global_generators_are_left_alone():
    before = torch.get_rng_state()
    first, again, other = (resolve(graph(), 50, 2, (300.0,), seed).tensors["x"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_longer_or_wider_request_extends_a_smaller_one():
    small, large = (resolve(graph(), *axes, (9, 300), 1, True).tensors["x"] for axes in [(50, 2), (300, 7)])
    assert torch.equal(small, large[:50, :2])


def test_two_inputs_with_one_seed_differ():
    bindings = [snn.PoissonInputBinding(name, 50, 2, (300.0,), 0) for name in "xy"]
    assert not torch.equal(*snn.resolve_poisson_input_bindings(graph(x=4, y=4), bindings=bindings).tensors.values())


def test_poisson_input_mixes_with_a_mask():
    poisson, inputs = [snn.PoissonInputBinding("x", 5, 2, (300.0,), 0)], {"valid": np.ones((5, 2))}
    protocol = snn.resolve_input_bindings(graph(mask=True), poisson_bindings=poisson, inputs=inputs).protocol
    assert (protocol["representation"], list(protocol["resolution"])) == ("mixed", ["poisson"])


REFUSALS = {
    "two fixed rates": ((5, 2, (1.0, 2.0), 0), "exactly one rate"),
    "no rates": ((5, 2, (), 0, True), "at least one rate"),
    "negative rate": ((5, 2, (-1.0,), 0), "finite, non-negative"),
    "nan rate": ((5, 2, (np.nan,), 0), "finite, non-negative"),
    "probability above one": ((5, 2, (1001.0,), 0), "at most 1, which is 1000 Hz"),
    "no steps": ((0, 2, (1.0,), 0), "steps_count"),
    "no batch": ((5, 0, (1.0,), 0), "batch_size"),
    "fractional seed": ((5, 2, (1.0,), 0.5), "seed"),
    "too large to be dense": ((10**8, 1000, (1.0,), 0), "dense tensor.*limit"),
}


@pytest.mark.parametrize(("fields", "message"), REFUSALS.values(), ids=REFUSALS)
def test_bad_poisson_requests_are_refused(fields, message):
    with pytest.raises(snn.SnnError, match=message):
        resolve(graph(), *fields)


def test_poisson_feeds_only_spike_inputs():
    with pytest.raises(snn.SnnError, match=r"input 'c'.*'spikes'"):
        snn.resolve_poisson_input_bindings(graph(c=4), bindings=[snn.PoissonInputBinding("c", 5, 2, (1.0,), 0)])


@pytest.mark.parametrize("chance", [1e-8, 1e-5, 1e-3, 0.03, 0.3, 0.5, 0.9, 0.999])
def test_the_number_of_spikes_is_binomial(chance):
    source = stream(chance, 10, 100, int(min(2e5, 1000 / chance)))
    count = len(source.draw(0, source.steps).events)
    assert stats.binomtest(count, int(np.prod(source.shape)), chance).pvalue > 1e-3


def test_chances_of_zero_and_one_are_exact():
    assert (drawn([0, 1, 1e-44], 2, 3, 300) == [False, True, False]).all()


@pytest.mark.parametrize("chance", [0.01, 0.2])
def test_intervals_are_geometric_and_independent(chance):
    gaps = np.diff(np.flatnonzero(drawn(chance, 1, 1, int(1e5 / chance))))
    edges = np.unique(stats.geom.ppf(np.linspace(0.02, 0.98, 40), chance))
    expected = np.diff([0, *stats.geom.cdf(edges, chance), 1]) * len(gaps)
    assert stats.chisquare(np.bincount(np.searchsorted(edges, gaps)), expected).pvalue > 1e-3
    assert stats.pearsonr(gaps[1:], gaps[:-1]).pvalue > 1e-3


def test_every_step_of_a_block_is_equally_likely():
    assert stats.chisquare(drawn(0.02, 200, 100, 3 * BLOCK).sum((1, 2))).pvalue > 1e-3


def test_channels_samples_epochs_and_seeds_are_independent():
    steps = 4000
    trains = np.hstack([drawn(0.3, 6, 6, steps, seed, epoch).reshape(steps, -1) for seed in (0, 1) for epoch in (0, 1)])
    scores = np.corrcoef(trains.T)[np.triu_indices(trains.shape[1], 1)] * steps**0.5
    assert np.abs(scores).max() < 5
    assert scores.std() == pytest.approx(1, abs=0.03)


def test_any_window_reads_the_same():
    source, rng = stream(0.1, 3, 37, 700), np.random.default_rng(0)
    whole = source.read(0, 700, "cpu")
    for start, stop in np.sort(rng.integers(0, 701, (30, 2))).tolist():
        assert torch.equal(source.read(start, stop, "cpu"), whole[start:stop])


@pytest.mark.parametrize("first_step", [0, 77])
def test_short_windows_in_either_direction_read_the_same(first_step):
    whole = drawn(0.1, 3, 37, 400 + first_step)[first_step:]
    source = replace(stream(0.1, 3, 37, 400), first_step=first_step)
    for start in (*range(0, 400, 5), *range(395, -1, -5)):
        np.testing.assert_array_equal(source.read(start, start + 5, "cpu"), whole[start : start + 5])


def test_spikes_sent_as_coordinates_are_the_same(device):
    events = stream(0.1, 3, 37, 200).draw(0, 200)
    for dtype in (torch.bool, torch.uint8):
        sent = replace(events, dtype=dtype).read(20, 150, device)
        assert sent.device.type == device.type and torch.equal(sent.bool().cpu(), events.read(20, 150, "cpu"))


def test_a_seed_keeps_its_spikes_so_that_stored_runs_replay():
    spikes = resolve(graph(), 300, 2, (5.0, 15.0), 1, True).tensors["x"]
    assert spikes.flatten().nonzero().flatten().tolist()[::3] == [50, 349, 506, 978, 1254, 1661, 1818, 2144]


def test_a_channel_does_not_depend_on_the_others():
    chance = np.full(40, 0.2)
    chance[:17] = 0
    np.testing.assert_array_equal(drawn(chance, 2, 40, 300)[..., 17:], drawn(0.2, 2, 40, 300)[..., 17:])


def test_the_event_buffer_grows():
    arguments = (np.full((2, 3), 0.9, "f4"), np.arange(2), (0, 2), 0, 0, (0, 0.0), 0, 500)
    np.testing.assert_array_equal(bernoulli_events(*arguments, 0), bernoulli_events(*arguments, 10**4))


def test_spikes_do_not_depend_on_how_many_threads_draw_them():
    from snn.inputs.streams import PoissonStream

    stream = PoissonStream(np.full((7, 2000), 0.01, np.float32), np.arange(7), 500, seed=3, epoch=1)
    before, drawn = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            drawn.append(stream.read(0, 500, torch.device("cpu")))
    finally:
        torch.set_num_threads(before)
    assert drawn[0].any() and torch.equal(*drawn)


def test_a_rate_near_one_spike_a_step_points_to_true_counts(recwarn):
    resolve(graph(1.0, x=5), 10, 1, (500.0,), 0)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"input 'x': 600 Hz.*net\.poisson"):
        assert resolve(graph(1.0, x=5), 10, 1, (600.0,), 0).tensors["x"].max() == 1
    with pytest.raises(snn.SnnError, match=r"at most 1.*net\.poisson"):
        resolve(graph(1.0, x=5), 10, 1, (2000.0,), 0)
