import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

from snn.errors import SnnError
from snn.nlb import CountsFit, Options, Rates, Settings, bits_per_spike, fit_counts
from snn.nlb.fitting import choosing
from snn.nlb.fitting.examples import Examples
from snn.nlb.fitting.heldout import Split

QUICK = {"cells": 8, "latents": 3, "members": 1, "updates": 2, "clock": 4}
REFERENCE = Options(backend="reference", device="cpu")


def noise(trials=10, bins=12, units=5):
    return np.random.default_rng(0).poisson(0.5, (trials, bins, units)).astype(np.float32)


def oscillation(trials, bins, seed):
    """The counts and rates of 24 units that follow a 2 Hz rhythm, with a new phase in each trial."""
    rng, tuning = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    phase = 2 * np.pi * (0.04 * np.arange(bins)[:, None] + rng.random((trials, 1, 1)))
    rates = 0.3 * np.exp(np.cos(phase + tuning))
    return rng.poisson(rates).astype(np.float32), rates


@pytest.fixture(scope="module")
def quick():
    return fit_counts(noise(), 20, fixed=QUICK, options=REFERENCE)


def test_a_fit_beats_smoothing_and_serves_trials_ten_times_as_long():
    fixed = {"cells": 64, "latents": 8, "members": 1, "updates": 250, "weight_decay": 0.3, "dropout": 0.0}
    counts, _ = oscillation(60, 30, seed=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing._Search, "run", lambda _: None)
        fitted = fit_counts(counts, 20, fixed=fixed | {"batch_size": 12})
    assert fitted.co_bps > fitted.smoothing_co_bps > 0
    counts, rates = oscillation(5, 300, seed=1)
    assert np.mean((fitted.predict(counts).main - rates) ** 2) < 0.25 * rates.var()


def test_padding_and_other_trials_change_no_rate(quick):
    counts = noise(3, 30)
    counts[0, 7:] = counts[1] = np.nan
    together, alone = quick.predict(counts), quick.predict(counts[:1, :7])
    np.testing.assert_allclose(together.main[0, :7], alone.main[0], rtol=1e-5)
    assert np.isfinite(together.main).all() and together.latents.shape == (3, 30, 3)


def test_long_trials_are_smoothed_as_by_one_gaussian(quick):
    latents = torch.randn(600, 2, 3, generator=torch.Generator().manual_seed(0))
    weight = gaussian_filter1d(np.ones(600), 1, mode="constant", truncate=8)[:, None, None]
    expected = gaussian_filter1d(latents.numpy(), 1, axis=0, mode="constant", truncate=8) / weight
    np.testing.assert_allclose(quick.ensemble.members[0]._smooth(latents, 600), expected, atol=1e-5)


def test_a_saved_fit_predicts_the_same(quick, tmp_path):
    quick.save(tmp_path)
    loaded = replace(CountsFit.load(tmp_path), backend="reference")
    np.testing.assert_array_equal(loaded.predict(noise()).main, quick.predict(noise()).main)
    assert (loaded.settings, loaded.co_bps) == (quick.settings, quick.co_bps)
    with pytest.raises(SnnError, match="fitted on 5 units"):
        loaded.predict(noise(units=4))


@pytest.mark.parametrize(("shape", "bin_ms"), [((1, 9, 3), 250), ((6, 70, 1), 1), ((3, 1, 2), 33.3)])
def test_too_few_trials_or_units_are_fitted_without_a_score(tmp_path, shape, bin_ms):
    fit_counts(noise(*shape) + 1, bin_ms, fixed=QUICK, options=REFERENCE).save(tmp_path)
    loaded = replace(CountsFit.load(tmp_path), backend="reference")
    assert math.isnan(loaded.co_bps) and math.isnan(loaded.smoothing_co_bps)
    assert np.isfinite(loaded.predict(noise(*shape)).main).all()


def test_silent_and_unobserved_units_are_fitted_and_scored():
    counts = noise()
    counts[..., 0], counts[..., 1], counts[3] = 0, np.nan, np.nan
    fitted = fit_counts(counts, 20, fixed=QUICK | {"template_members": 1}, options=REFERENCE)
    assert np.isfinite([fitted.co_bps, fitted.smoothing_co_bps]).all()
    assert fitted.predict(counts).main[..., :2].max() < 0.05
    with pytest.raises(SnnError, match="no spikes"):
        fit_counts(counts[..., :2], 20)


@pytest.mark.parametrize("windows", [5, 9, 60, 333])
def test_no_training_window_overlaps_a_held_out_one(windows):
    outer = Split.of(noise(windows), np.arange(windows), True, 0)
    inner = Split.of(outer.counts, outer.train, True, 0)
    assert len(outer.heldout) and len(inner.train)
    assert np.abs(outer.train[:, None] - outer.heldout).min() > 1
    assert (np.abs(inner.train[:, None] - inner.heldout) > 1).all()


def test_a_unit_is_hidden_when_it_is_scored():
    class Copying:
        def predict(self, counts, gain):
            return Rates(counts * gain + 0.5)

    split = Split.of(noise(20, units=9), np.arange(20), False, 0)
    spikes = split.counts[split.heldout]
    assert split.co_bps(Copying()) == pytest.approx(bits_per_spike(np.full(spikes.shape, 0.5), spikes))


def test_excerpts_reach_both_ends_of_a_trial_and_never_its_padding():
    counts = np.broadcast_to(np.arange(200, dtype=np.float32)[:, None], (2, 200, 3)).copy()
    counts[1, 100:] = np.nan
    examples = Examples(choosing.training_set(counts, 20, 20), Settings(), torch.Generator().manual_seed(0))
    batch = examples.batch(torch.arange(200) % 2)
    assert torch.equal(batch.target[..., 0], torch.arange(64.0)[:, None] + batch.start.T)
    assert [(int(part.min()), int(part.max())) for part in batch.start.view(-1, 2).T] == [(0, 136), (0, 36)]


@pytest.mark.parametrize("continuous", [False, True])
def test_the_search_keeps_what_scores_best_and_never_sees_the_scored_trials(monkeypatch, continuous):
    def score(split, member, every_unit):
        assert not np.intersect1d(np.r_[split.train, split.heldout], outer.heldout).size
        settings = member.settings
        assert settings.latents == 5
        return member.templates + (settings.clock == 12) - abs(settings.smooth_ms - 50) - abs(settings.updates - 1200)

    class Untrained(list):
        def to(self, _):
            vars(self).update(vars(self[0]))

    monkeypatch.setattr(choosing, "train_members", lambda members, *_: members)
    monkeypatch.setattr(choosing, "assemble", lambda members, *_: Untrained(members))
    monkeypatch.setattr(Split, "co_bps", score)
    outer = Split.of(noise(60), np.arange(60), continuous, 0)
    inner = Split.of(outer.counts, outer.train, continuous, 0)
    chosen = choosing.choose_settings(inner, 20, {"latents": 5}, REFERENCE, None)
    assert (chosen.smooth_ms, chosen.updates, chosen.latents) == (50, 1200, 5)
    assert (chosen.clock, chosen.template_members) == ((0, 0) if continuous else (12, 1))
