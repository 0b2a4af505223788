"""Spikes as events: their statistics against plain loops, and `simulate` against its own recordings."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import snn
from snn.execution import simulation
from snn.storage import read_arrays, write_arrays
from tests.core.execution.support import as_table, noisy_bundle, spike_times_of
from tests.core.inputs.support import bundle, snapshot, spikes

X = spikes(20, 9)


def random_counts(seed):
    """(time, batch, cells) with silent cells, and with two spikes in some steps."""
    rng = np.random.default_rng(seed)
    time, batch, cells = rng.integers((30, 1, 2), (90, 4, 8))
    return rng.poisson(np.resize([0.3, 0, 0.03], cells), (time, batch, cells))


def plain_cv(train, valid, least):
    times = np.repeat(np.arange(len(train)), train)
    gaps = [b - a for a, b in pairwise(times) if valid[a : b + 1].all()]
    return np.std(gaps) / np.mean(gaps) if len(gaps) >= least and any(gaps) else np.nan


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rates_and_variability_equal_a_loop_over_the_cells(seed, masked):
    counts, least = random_counts(seed), 1 + seed % 3
    valid = np.random.default_rng(seed).random(counts.shape[:2]) < (0.9 if masked else 1)
    times, mask = spike_times_of(counts, dt_ms=0.5), valid if masked else None
    np.testing.assert_allclose(times.rates_hz(mask=mask), 2000 * counts.mean(0, where=valid[..., None]))
    cv = [[plain_cv(counts[:, b, c], valid[:, b], least) for c in range(times.size)] for b in range(times.batch)]
    np.testing.assert_allclose(times.cv_isi(min_intervals=least, mask=mask), cv, atol=1e-12)


def test_a_clock_has_no_variability_and_a_bernoulli_train_has_its_closed_form():
    steps = np.arange(200_000)
    trains = np.stack([steps % 70 == 3, np.random.default_rng(0).random(len(steps)) < 0.19], axis=1)
    clock, chance = spike_times_of(trains[:, None]).cv_isi()[0].tolist()
    assert clock == 0 and chance == pytest.approx(0.81**0.5, rel=0.02)


def test_a_silent_population_has_rates_of_zero_and_no_variability():
    times = spike_times_of(np.zeros((5, 2, 3), dtype=int)).window(1).select(cells=[0, 2])
    assert times.rates_hz().tolist() == [[0, 0], [0, 0]] and times.cv_isi().isnan().all()


@pytest.mark.parametrize("seed", range(4))
def test_a_window_and_a_selection_are_slices_of_the_table(seed):
    counts = random_counts(seed)
    times = spike_times_of(counts, dt_ms=0.1, first_step=100)
    part = times.window(10.3, 12.1 * snn.ms)
    np.testing.assert_array_equal(as_table(part), counts[3:21])
    assert part.times_ms.equal(times.times_ms[(times.steps >= 3) & (times.steps < 21)])
    np.testing.assert_array_equal(as_table(times.window(0, 1e30)), counts)
    np.testing.assert_array_equal(as_table(times.select(cells=slice(1, None, 2), samples=-1)), counts[:, -1:, 1::2])
    active = times.rates_hz().sum(0) > 0
    np.testing.assert_array_equal(as_table(times.select(cells=active)), counts[..., active.numpy()])


def test_statistics_need_no_table_of_time_by_cells():
    steps, zeros = torch.tensor([0, 10**9, 2 * 10**9 - 1], dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    times = snn.SpikeTimes(steps, zeros, zeros + 99_999, 1.0, 100_000, 1, 2**31, 2 * 10**9)
    assert times.rates_hz()[0, -1] == 1.5e-6 and times.cv_isi()[0, -1] == pytest.approx(0, abs=1e-8)
    assert times.window(2**31 + 1).times_ms.tolist() == [2**31 + 10**9, 2**31 + 2 * 10**9 - 1]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.window(500), r"holds no step of .* from 0 to 5 ms"),
        (lambda x: x.window(3, 2), "holds no step"),
        (lambda x: x.window(float("nan")), "start_ms"),
        (lambda x: x.window(stop_ms=1 * snn.mV), "stop_ms"),
        (lambda x: x.select(cells=[3]), r"select\(cells=\).* for 3 cells"),
        (lambda x: x.select(cells=[0.5]), r"select\(cells=\)"),
        (lambda x: x.select(samples=slice(2, None)), "none of the 2 samples"),
        (lambda x: x.rates_hz(mask=np.ones((2, 5))), r"shape \(5, 2\), got shape \(2, 5\)"),
        (lambda x: x.cv_isi(min_intervals=0), "min_intervals"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(snn.SnnError, match=message):
        use(spike_times_of(np.ones((5, 2, 3), dtype=int)))


def run(**fields):
    usual = {"bundle": bundle(), "backend": "reference", "device": "cpu", "recording": ["h.spikes"]}
    return snn.simulate(snn.ExecutionSpec(**usual | {"spike_times": ["h"]} | fields))


def assert_matches_recording(result):
    found, expected = result.spike_times["h"], spike_times_of(result.recordings["h.spikes"].cpu())
    assert len(expected.steps) and as_table(found).shape == as_table(expected).shape
    for field in ("steps", "samples", "cells"):
        torch.testing.assert_close(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize("edits", [[], [snn.DropSpikes("h", 0.5), snn.AddPoissonSpikes("h", 300)]])
def test_spike_times_are_the_recorded_spikes(backend, device, edits):
    result = run(inputs={"x": X}, interventions=edits, backend=backend, device=device)
    assert_matches_recording(result)
    assert result.spike_times["h"].rates_hz().mean() == pytest.approx(result.metrics["rates_hz"]["h"])


@pytest.mark.parametrize("size", [1, 4, 9])
def test_a_padded_snapshot_in_batches_gives_one_sorted_list(tmp_path, size):
    valid = np.arange(20)[:, None] < np.arange(12, 21)
    arrays, encoder = dict(features=X, labels=np.arange(9), valid=valid), snn.DatasetEncoder("prebinned_spikes")
    result = run(dataset_binding=snapshot(tmp_path, arrays, encoder, mask_key="valid"), options={"batch_size": size})
    assert_matches_recording(result)
    assert result.spike_times["h"].rates_hz(mask=valid).mean() == pytest.approx(result.metrics["rates_hz"]["h"])


def test_a_continued_run_without_inputs_carries_on_the_clock():
    fields = dict(bundle=noisy_bundle(20, driven=False), backend="cpu", recording="none", spike_times="h")
    first = run(**fields, options={"duration_ms": 130})
    second = run(**fields, options={"duration_ms": 170}, runtime_state=first.runtime_state)
    parts, whole = [x.spike_times["h"] for x in (first, second)], run(**fields, options={"duration_ms": 300})
    assert all(len(part.steps) and part.batch == 1 for part in parts)
    for field in ("times_ms", "cells"):
        assert torch.cat([getattr(part, field) for part in parts]).equal(getattr(whole.spike_times["h"], field))


@pytest.mark.parametrize("names", [["z"], ["h.spikes"], ["x"], [3], None])
def test_a_bad_name_is_refused_before_any_weight_is_drawn(monkeypatch, names):
    monkeypatch.setattr(snn.Model, "__init__", lambda *_, **__: pytest.fail("the model was built"))
    with pytest.raises(snn.SnnError, match="spike_times: expected"):
        run(inputs={"x": X}, spike_times=names)


def test_stored_spike_times_are_read_back_whole(tmp_path):
    result = run(inputs={"x": X}, runtime_state=run(inputs={"x": X}).runtime_state)
    for path in (result.write(tmp_path / "run"), tmp_path / "run" / "spike_times.npz"):
        torch.testing.assert_close(vars(snn.load_spike_times(path)["h"]), vars(result.spike_times["h"]))
    with pytest.raises(snn.SnnError, match="kept no spike times"):
        snn.load_spike_times(run(inputs={"x": X}, spike_times=[]).write(tmp_path / "plain"))


DAMAGE = {
    "one number as 'h.size'": lambda a: a.pop("h.size"),
    "a positive 'h.dt_ms'": lambda a: a.update({"h.dt_ms": np.nan}),
    "int32 as 'h.cells'": lambda a: a.update({"h.cells": a["h.cells"] / 2}),
    "'h.samples' for each spike": lambda a: a.update({"h.samples": a["h.samples"][1:]}),
    "'h.samples' below its batch": lambda a: a.update({"h.batch": 2}),
    "ascending": lambda a: a.update({"h.steps": a["h.steps"][::-1]}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, message):
    file = run(inputs={"x": X}).write(tmp_path) / "spike_times.npz"
    DAMAGE[message](arrays := read_arrays(file))
    write_arrays(file, arrays)
    with pytest.raises(snn.SnnError, match=message):
        snn.load_spike_times(file)
    with pytest.raises(snn.SnnError, match="altered after the run"):
        snn.load_spike_times(tmp_path)


def test_a_run_without_inputs_shows_progress(monkeypatch, capsys):
    spec = snn.ExecutionSpec(bundle=noisy_bundle(0, driven=False), backend="reference", options={"duration_ms": 9})
    monkeypatch.setattr(simulation, "PROGRESS_DELAY_S", 0)
    snn.simulate(replace(spec, spike_times=["h"]), progress=True)
    assert "100%" in capsys.readouterr().err


def test_ctrl_c_stops_a_long_run_that_is_under_way_and_leaves_no_folder(tmp_path):
    net = snn.Network("endless", dt=0.1 * snn.ms)
    net.population("h", size=100_000, neuron=snn.LIF())
    snn.compile(net).write(tmp_path / "net")
    command = [sys.executable, "-m", "snn", "sim", f"--bundle={tmp_path / 'net'}", f"--out-dir={tmp_path / 'run'}"]
    command += ["--t-ms=1e7", "--spike-times=h", "--device=cpu"]

    def take_interrupts():  # a test runner in the background would pass on that it ignores them
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=take_interrupts) as child:
        try:
            assert b"simulating" in os.read(child.stderr.fileno(), 1000)
            child.send_signal(signal.SIGINT)
            assert child.wait(timeout=120) == 130  # the whole run would take hours
        finally:
            child.kill()
    assert not (tmp_path / "run").exists()
