"""Statistics of spike trains against dense NumPy, and their export to Neo and NWB."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch

import snn
from snn.model import spike_statistics
from tests.core.execution.support import spike_times_of

COUNTS = np.random.default_rng(0).poisson(0.2, (53, 3, 6))
COUNTS[:, :, 2] = 0
COUNTS[0, 1, 0] = COUNTS[-1, 1, 0] = 2
SPIKES = spike_times_of(COUNTS, dt_ms=0.1, first_step=7)


@pytest.mark.parametrize("width", [1, 3, 7, 26])
def test_binned_statistics_match_dense_counts(width, monkeypatch):
    monkeypatch.setattr(spike_statistics, "_ENTRIES_AT_ONCE", 20)
    binned = COUNTS[: 53 // width * width].reshape(-1, width, 3, 6).sum(1)
    with np.errstate(invalid="ignore"):
        fano, across_samples = binned.var(0) / binned.mean(0), COUNTS.sum(0).var(0) / COUNTS.sum(0).mean(0)
        matrices = np.array([np.corrcoef(binned[:, sample].T) for sample in range(3)])
    bin_ms, pairs = width * 0.1, torch.cartesian_prod(torch.arange(6), torch.arange(6))
    np.testing.assert_allclose(SPIKES.fano_factor(bin_ms), fano)
    np.testing.assert_allclose(SPIKES.fano_factor(), across_samples)
    np.testing.assert_allclose(SPIKES.psth(100 * width * snn.us).rates_hz, binned.mean((1, 2)) / bin_ms * 1000)
    np.testing.assert_allclose(SPIKES.psth(bin_ms).times_ms, 0.7 + bin_ms * np.arange(len(binned)))
    np.testing.assert_allclose(SPIKES.correlation(bin_ms), matrices, atol=1e-12)
    np.testing.assert_allclose(SPIKES.correlation(bin_ms, pairs=pairs), matrices.reshape(3, 36), atol=1e-12)
    first, second = SPIKES.select(cells=slice(2)), SPIKES.select(cells=slice(2, 6))
    np.testing.assert_allclose(first.correlation(bin_ms, other=second), matrices[:, :2, 2:], atol=1e-12)
    np.testing.assert_allclose(first.correlation(bin_ms, pairs=[(1, 3)], other=second)[:, 0], matrices[:, 1, 5])


def test_a_spike_in_every_step_gives_a_flat_psth_though_its_times_round():
    steady = spike_times_of(np.ones((3000, 1, 2)), dt_ms=0.1, first_step=1_000_001)
    assert len(steady.psth(0.3).rates_hz.unique()) == 1
    assert steady.fano_factor(0.3).tolist() == [[0, 0]]
    assert steady.correlation(0.3).isnan().all()


def test_a_silent_population_has_a_zero_psth_and_no_other_statistic():
    silent = spike_times_of(np.zeros((10, 2, 3)))
    assert silent.psth(5).rates_hz.tolist() == [0, 0]
    for values in (silent.fano_factor(), silent.correlation(5), silent.correlation(5, pairs=[(0, 1)])):
        assert values.isnan().all()


def test_chosen_pairs_of_a_large_circuit_take_memory_that_follows_the_spikes():
    random = np.random.default_rng(0)
    steps, cells = np.sort(random.integers(0, 10**6, 200_000)), random.integers(1, 77_000, 200_000)
    cells[::1000], steps[1::1000], cells[1::1000] = 0, steps[::1000], 77_000  # The first and last cells fire together.
    events = (torch.from_numpy(x).int() for x in (steps, 0 * steps, cells))
    spikes = snn.SpikeTimes(*events, 0.1, 77_001, 1, 0, 10**6)
    SPIKES.fano_factor()  # This loads SciPy, whose own memory is not the point.
    tracemalloc.start()
    values, fano = spikes.correlation(0.1, pairs=[(0, 77_000), (0, cells[2])]), spikes.fano_factor(0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(values, [[1, 0]], atol=1e-3)
    assert fano.nanmean() == pytest.approx(1, abs=1e-3) and peak < 30e6
    with pytest.raises(snn.SnnError, match=r"every pair.*pairs="):
        spikes.correlation(5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: SPIKES.psth(0.25), "whole number of steps of 0.1 ms, got 0.25"),
        (lambda: SPIKES.psth(0), "positive"),
        (lambda: SPIKES.psth(float("nan")), "psth"),
        (lambda: SPIKES.psth(1 * snn.mV), "psth"),
        (lambda: SPIKES.psth(6), "1 or more bins"),
        (lambda: SPIKES.fano_factor(3), "2 or more bins"),
        (lambda: SPIKES.select(samples=0).fano_factor(), "pass bin_ms="),
        (lambda: SPIKES.correlation(1, pairs=[0, 1]), "such as"),
        (lambda: SPIKES.correlation(1, pairs=[(0.5, 1)]), "such as"),
        (lambda: SPIKES.correlation(1, pairs=[(0, 1), (0, 6)]), r"\[0, 6\] is out of range"),
        (lambda: SPIKES.correlation(1, pairs=[(-1, 0)]), "out of range"),
        (lambda: SPIKES.correlation(1, other=SPIKES.window(1)), "same run and window"),
        (lambda: SPIKES.correlation(1, other=COUNTS), "got ndarray"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(snn.SnnError, match=message):
        call()


def test_neo_has_a_segment_for_each_sample_and_a_train_for_each_cell():
    pytest.importorskip("neo")
    block = SPIKES.to_neo()
    assert [len(segment.spiketrains) for segment in block.segments] == [6, 6, 6]
    for sample, cell in np.ndindex(3, 6):
        train = block.segments[sample].spiketrains[cell]
        np.testing.assert_array_equal(train.magnitude, (7 + np.repeat(np.arange(53), COUNTS[:, sample, cell])) * 0.1)
        assert train.annotations == {"cell": cell, "sample": sample} and train.dimensionality.string == "ms"
        assert (float(train.t_start), float(train.t_stop)) == pytest.approx((0.7, 6))


def test_an_nwb_file_is_valid_and_reads_back_trial_by_trial(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    file = snn.write_nwb(tmp_path / "run.nwb", {"e": SPIKES, "ï": SPIKES.select(cells=[1, 2])}, session_id="first")
    assert pynwb.validate(path=file) == []
    with pynwb.NWBHDF5IO(file) as io:
        stored = io.read()
        units, trials = stored.units, stored.trials
        assert stored.session_id == "first" and units.resolution == pytest.approx(1e-4)
        assert list(units["population"][:]) == 6 * ["e"] + 2 * ["ï"] and list(units["cell"][:]) == [*range(6), 0, 1]
        for row, cell in enumerate([*range(6), 1, 2]):
            times = units["spike_times"][row]
            assert units["obs_intervals"][row].tolist() == [[trials["start_time"][0], trials["stop_time"][-1]]]
            assert (np.diff(times) >= 0).all()
            for sample, (start, stop) in enumerate(zip(trials["start_time"][:], trials["stop_time"][:], strict=True)):
                expected = np.repeat(np.arange(53), COUNTS[:, sample, cell]) * 1e-4
                np.testing.assert_allclose(times[(start <= times) & (times < stop)] - start, expected, atol=1e-12)


def test_an_nwb_file_is_replaced_only_when_asked_and_only_by_a_good_one(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    file = snn.write_nwb(tmp_path / "run.nwb", SPIKES)
    before = file.read_bytes()
    for spikes, options, message in [
        (SPIKES, {}, "exists"),
        ({}, {"overwrite": True}, "no spike times"),
        ({"e": COUNTS}, {"overwrite": True}, "got ndarray"),
        ({"e": SPIKES, "i": SPIKES.window(1)}, {"overwrite": True}, "population 'i'"),
        (SPIKES, {"overwrite": True, "colour": "red"}, "colour"),
    ]:
        with pytest.raises(snn.SnnError, match=message):
            snn.write_nwb(file, spikes, **options)
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]
    with pynwb.NWBHDF5IO(snn.write_nwb(file, SPIKES.select(cells=2), overwrite=True)) as io:
        assert [len(times) for times in io.read().units["spike_times"][:]] == [0]


def test_a_missing_library_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "neo", None)
    monkeypatch.setitem(sys.modules, "pynwb", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'snnfuse\[neo\]'"):
        SPIKES.to_neo()
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'snnfuse\[nwb\]'"):
        snn.write_nwb(tmp_path / "run.nwb", SPIKES)
