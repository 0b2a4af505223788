import json
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

from snn import nlb
from snn.cli import main
from snn.errors import SnnError
from snn.nlb.fitting.heldout import Split
from snn.nlb.latents.axes import LatentAxes
from snn.nlb.latents.segments import Segments
from snn.nlb.recordings.tables import Table
from tests.nlb.lab_files import histograms, poisson_times, write_nwb

TINY = "--cells 8 --members 2 --template-members 0 --updates 3 --clock 4 --smooth-ms 40 --backend reference"
IDS, HERTZ = np.array([50, 10, 40, 20, 70, 30]), np.array([40, 5, 80, 10, 20, 2])
TIMES = [poisson_times(1, 40, hertz, seed)[0] for seed, hertz in enumerate(HERTZ)]
STARTS = np.random.default_rng(0).permutation(np.arange(1, 37, 1.5))
TRIALS = {
    "id": 100 + np.arange(24),
    "start_time": STARTS,
    "stop_time": STARTS + np.tile([0.3, 0.4], 12),
    "side": np.tile([b"$left", b"_right$^"], 12),
}


def latents_command(line):
    main(["nlb", "latents", *line.split()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a.nwb, and a run that was fitted on its trials."""
    folder = tmp_path_factory.mktemp("latents")
    write_nwb(folder / "a.nwb", TIMES, {"reaches": TRIALS}, id=IDS)
    latents_command(f"{folder}/a.nwb --trials reaches --latents 3 --color-by side --out-dir {folder}/run {TINY}")
    return folder


@pytest.fixture(scope="module")
def result(folder):
    return nlb.Latents.load(folder / "run")


def test_the_file_has_the_users_trials_and_units_in_their_own_order(folder):
    with np.load(folder / "run" / "latents.npz") as stored:
        counts, rates, latents = stored["counts"], stored["rates"], stored["latents"]
        assert_array_equal(stored["unit_ids"], IDS)
        assert_array_equal(stored["trial_ids"], TRIALS["id"])
        assert_array_equal(stored["times_ms"], np.arange(10, 400, 20))
        assert stored["trials.side"][1] == "_right$^"
        approximation = stored["offsets"] + latents @ stored["loadings"]
    assert_array_equal(counts[1::2], histograms(TIMES, STARTS[1::2], np.arange(0, 401, 20)))
    assert latents.shape == (24, 20, 3)
    assert_array_equal(np.isnan(rates), np.isnan(counts))
    assert_array_equal(np.isnan(latents[..., 0]), np.isnan(counts[..., 0]))
    assert_array_equal(np.argsort(np.nanmean(rates, (0, 1))), np.argsort(HERTZ))
    assert (np.diff(np.nanvar(latents, (0, 1))) < 0).all()
    assert np.nanmean((approximation - np.log(rates)) ** 2) < np.nanvar(np.log(rates), (0, 1)).mean()
    summary = json.loads((folder / "run" / "latents.json").read_text())
    assert f"{summary['co-bps']:.4f}, against {summary['smoothing co-bps']:.4f}" in summary["verdict"]
    assert all((folder / "run" / name).stat().st_size for name in ("trajectories.png", "rates.png"))


def test_every_unit_informs_the_latents(folder, result):
    for unit in range(len(IDS)):
        counts = result.spikes.counts[:4].copy()
        counts[..., unit] += 5
        changed = nlb.apply_latents(folder / "run", replace(result.spikes, counts=counts))
        assert np.nanmax(np.abs(changed.latents - result.latents[:4])) > 1e-4


def test_a_run_matches_units_by_id_and_keeps_its_axes(folder, result):
    by_id = {99: TIMES[0]} | {unit: TIMES[row] for row, unit in sorted(enumerate(IDS), key=lambda pair: pair[1])}
    spikes = nlb.bin_spikes(nlb.read_recording(by_id), {name: values[:5] for name, values in TRIALS.items()})
    with pytest.warns(UserWarning, match="not fitted on: 99"):
        again = nlb.apply_latents(folder / "run", spikes)
    assert again.spikes.units.ids.tolist() == sorted(IDS) and "not fitted on: 99" in again.spikes.notes[0]
    assert_allclose(again.rates, result.rates[:5][..., np.argsort(IDS)], rtol=1e-4)
    assert_allclose(again.latents, result.latents[:5], atol=1e-4)
    assert_array_equal(again.axes.loadings, result.axes.loadings[:, np.argsort(IDS)])


@pytest.mark.parametrize(("window", "bins"), [("0 60", 3), ("100 1500", 70)])
def test_a_run_applies_to_trials_of_another_length(folder, tmp_path, window, bins):
    (tmp_path / "new.csv").write_text("trial,start_time\n3,20.5\n1,7.25\n")
    new = f"--trials {tmp_path}/new.csv --window {window}"
    latents_command(f"{folder}/a.nwb {new} --run {folder}/run --out-dir {tmp_path}/new")
    applied = nlb.Latents.load(tmp_path / "new")
    assert applied.latents.shape == (2, bins, 3) and np.isfinite(applied.latents).all()
    assert applied.spikes.trials.ids.tolist() == [3, 1]


def test_a_run_refuses_spikes_that_it_would_misread(folder, result):
    recording, run = nlb.read_recording(folder / "a.nwb"), folder / "run"
    with pytest.raises(SnnError, match="bins of 20 ms, not 10 ms"):
        nlb.apply_latents(run, nlb.bin_spikes(recording, "reaches", bin_ms=10))
    with pytest.raises(SnnError, match="these spikes lack: 70"):
        nlb.apply_latents(run, nlb.bin_spikes(nlb.read_recording(folder / "a.nwb", units="id<70"), "reaches"))
    with pytest.raises(SnnError, match=r"after 'start_time' on\. Give trials with that event"):
        nlb.apply_latents(run, nlb.bin_spikes(recording, "reaches", align="stop_time", window=(0, 200)))
    with pytest.raises(SnnError, match="starts no earlier"):
        nlb.apply_latents(run, nlb.bin_spikes(recording, "reaches", window=(-200, 200)))
    with pytest.raises(SnnError, match="one of the inputs"):
        nlb.apply_latents(run, result.spikes, run, overwrite=True)
    assert_array_equal(nlb.Latents.load(run).rates, result.rates)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--latents 7", "7 latents need at least as many units"),
        ("--color-by colour", "no column 'colour'; its columns are"),
        ("--members 0", "setting 'members'"),
        ("--run elsewhere", "not a finished run"),
    ],
)
def test_a_bad_request_is_refused_before_the_fit(folder, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        latents_command(f"{folder}/a.nwb --trials reaches --out-dir {tmp_path}/run {flags}")
    assert not list(tmp_path.iterdir())


def test_a_continuous_recording_is_fitted_at_any_bin_width(tmp_path):
    spikes = nlb.bin_spikes(nlb.read_recording(TIMES), bin_ms=112.5)
    settings = {"cells": 8, "latents": 2, "members": 1, "updates": 2, "smooth_ms": 100}
    whole = nlb.fit_latents(spikes, tmp_path, 4, settings=settings, options=nlb.Options(backend="reference"))
    assert whole.latents.shape == (1, 356, 4) and np.isfinite(whole.latents).all()
    assert_allclose(whole.rates.mean((0, 1)), spikes.counts.mean((0, 1)), rtol=0.5)
    assert_allclose(nlb.apply_latents(tmp_path, spikes).latents, whole.latents, atol=1e-4)


@pytest.mark.parametrize(("gap_s", "window"), [(0.25, (-260, 740)), (0.5, (0, 500)), (14, (0, 22_000))])
def test_no_spike_of_a_held_out_trial_is_trained_on(tmp_path, monkeypatch, gap_s, window):
    """With stimuli every 250 ms and windows of a second, pure noise would otherwise beat smoothing."""
    events = np.random.default_rng(1).permutation(1 + gap_s * np.arange(60 if window[1] < 1000 else 2))
    spikes = nlb.bin_spikes(nlb.read_recording(TIMES), {"cue": events}, align="cue", window=window)
    first_bins = np.round((events + window[0] / 1000) * 100)  # Each bin's time, in 10 ms, stands in for its counts.
    clock = (first_bins[:, None] + 2 * np.arange(spikes.counts.shape[1]))[..., None] * np.ones(len(IDS), np.float32)
    splits, split_of = [], Split.of
    monkeypatch.setattr(Split, "of", lambda *arguments: splits.append(split_of(*arguments)) or splits[-1])
    monkeypatch.setattr("snn.nlb.fitting.counts.choose_settings", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nlb.fit_latents(replace(spikes, counts=clock), tmp_path)
    for split in splits:
        trained, scored = (np.unique(split.counts[trials]) for trials in (split.train, split.heldout))
        assert not (np.abs(trained[:, None] - scored) < 2).any()
    assert len(splits[0].heldout) and len(splits[0].train)
    if window[1] < 1000:
        assert (len(splits[0].train), len(splits[0].heldout)) == (42 if gap_s == 0.25 else 48, 12)


def test_a_unit_that_was_never_observed_gets_no_invented_rates(result, tmp_path):
    counts = result.spikes.counts[:2].copy()
    counts[..., 2] = np.nan
    spikes = replace(result.spikes, counts=counts, trials=result.spikes.trials.take(np.arange(2)))
    settings = {"cells": 8, "members": 1, "template_members": 0, "updates": 1}
    with pytest.warns(UserWarning, match="never observed in these trials: 40"):
        fitted = nlb.fit_latents(spikes, tmp_path, settings=settings, options=nlb.Options(backend="reference"))
    assert fitted.spikes.units.ids.tolist() == [50, 10, 20, 70, 30] and fitted.rates.shape == (2, 20, 5)


@pytest.mark.parametrize("seed", range(20))
def test_segments_join_into_what_was_cut(seed):
    rng = np.random.default_rng(seed)
    values = rng.random((rng.integers(1, 4), rng.integers(1, 300), 2), np.float32)
    values[0, 20:90] = np.nan
    segments = Segments.of(values, int(rng.integers(1, 60)))
    assert not np.isnan(segments.cut()).all((1, 2)).any()
    assert_allclose(segments.rates(np.nan_to_num), values, rtol=1e-6)


def test_segments_that_disagree_join_without_a_jump():
    segments = Segments.of(np.zeros((1, 1000, 1), np.float32), 200)
    joined = segments.rates(lambda counts: counts + np.arange(len(counts))[:, None, None])[0, :, 0]
    assert (joined[0], joined[-1]) == (0, len(segments.starts) - 1) and np.abs(np.diff(joined)).max() < 0.021


def test_the_axes_are_scikit_learns_components_of_the_weighted_log_rates():
    rng = np.random.default_rng(0)
    rates = np.exp(0.3 * rng.normal(size=(30, 400, 3)) @ rng.normal(size=(3, 9)) + rng.normal(size=9))
    rates[::2, 300:] = np.nan
    axes, valid = LatentAxes.fit(rates, 3), ~np.isnan(rates[..., 0])
    means, peer = rates[valid].mean(0), PCA(3)
    expected = peer.fit_transform(np.log(rates[valid]) * np.sqrt(means / means.mean()))
    assert_allclose(axes.project(rates)[valid], expected, atol=1e-5)
    assert_allclose(axes.explained_variance, peer.explained_variance_ratio_)
    assert_allclose(axes.offsets + axes.project(rates) @ axes.loadings, np.log(rates), atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "smoothing", "words"),
    [
        (0.2, 0.1, "better than smoothed"),
        (0.1, 0.2, "Prefer smoothed"),
        (-0.1, -0.2, "Do not"),
        (np.nan, 0, "unchecked"),
    ],
)
def test_the_verdict_follows_the_scores(result, ours, smoothing, words):
    assert words in replace(result, co_bps=ours, smoothing_co_bps=smoothing).verdict


def test_pictures_show_the_trials_by_their_column(result):
    figure = Figure()
    first, second, third = figure.subplots(3)
    nlb.plot_trajectories(result, "side", ax=first)
    assert len(first.get_legend().texts) == 2 and len(first.lines) == 24 + 2
    assert_array_equal(first.lines[1].get_xydata(), result.latents[1, :, :2])
    assert_array_equal(first.lines[0].get_color(), first.lines[2].get_color())
    assert not np.array_equal(first.lines[0].get_color(), first.lines[1].get_color())
    nlb.plot_rates(result, 40, "side", ax=second)
    assert_allclose(second.images[0].get_array()[12:], 50 * result.rates[1::2, :, 2])
    assert len(second.lines[0].get_xdata()) == (result.spikes.counts[..., 2] > 0).sum()
    columns = {"speed": np.append(np.nan, np.arange(23.0)), "clip": np.arange(24).astype(str)}
    many = replace(result, spikes=replace(result.spikes, trials=Table.of("trials", columns)))
    for column in columns:
        nlb.plot_trajectories(many, column, ax=third)
    assert [ax.get_ylabel() for ax in figure.axes[-2:]] == list(columns)
    figure.savefig(BytesIO(), dpi=20)


@pytest.mark.parametrize("values", [[10001.0, 10002.0], ["stimuli/" * 40 + "a.png", "stimuli/" * 40 + "b.png"]])
def test_a_legend_tells_values_apart_in_few_letters(result, values):
    trials = replace(result.spikes.trials, columns={"shown": np.tile(values, 12)})
    ax = nlb.plot_trajectories(
        replace(result, spikes=replace(result.spikes, trials=trials)), "shown", ax=Figure().gca()
    )
    first, second = (text.get_text() for text in ax.get_legend().get_texts())
    assert first != second and len(first) < 50
