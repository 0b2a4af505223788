import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import snn
from snn.errors import SnnError
from snn.nlb import (
    DATASETS,
    BundleRates,
    Data,
    Options,
    Run,
    Settings,
    Smoothing,
    bits_per_spike,
    fit,
    from_arrays,
    generate_reaching,
    report,
    submission,
)
from snn.nlb.fitting.examples import Examples, TrainingSet
from snn.nlb.fitting.templates import fit_templates
from snn.training import PoissonLikelihood, TrainSpec

TINY = Settings(cells=8, latents=4, members=1, template_members=0, updates=3, batch_size=4)
REFERENCE = Options(backend="reference", device="cpu")


def small(seed=0, **split):
    """14 bins of 5 ms, which is no whole number of steps, with NaN padding."""
    spikes = np.random.default_rng(seed).poisson(0.5, (12, 20, 8)).astype(np.float32)
    spikes[::4, 11:] = np.nan
    return from_arrays(spikes, 5, **{"forward_bins": 6} | split)


def predicted(folder, data, refit=False):
    return submission(Run.load(folder).ensemble(refit, backend="reference"), data)["custom"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(small(), folder, replace(TINY, template_members=1), REFERENCE, refit=True)
    return folder


def test_a_spiking_network_beats_smoothing_on_generated_reaches(tmp_path):
    data, truth = generate_reaching()
    scores = fit(data, tmp_path, replace(Settings.recipe("reaching"), template_members=0)).scores[data.dataset]
    smoothing = report(data.target, submission(Smoothing.fit(data), data)).scores[data.dataset]
    ceiling = bits_per_spike(truth.main[..., 48:], data.eval.heldout)
    assert max(smoothing["co-bps"].value, 0.75 * ceiling) < scores["co-bps"].value < ceiling
    assert scores["vel R2"].value > smoothing["vel R2"].value
    assert scores["fp-bps"].value > 0
    assert json.loads((tmp_path / "metrics.json").read_text())["co-bps"] == scores["co-bps"].value


def test_nothing_of_the_evaluation_trials_but_their_heldin_spikes_reaches_a_model(run, tmp_path):
    data, other = small(), small(seed=1)
    swapped = Data(data.dataset, data.train, replace(other.eval, heldin=data.eval.heldin))
    assert not np.array_equal(swapped.eval.heldout, data.eval.heldout, equal_nan=True)
    fit(swapped, tmp_path, replace(TINY, template_members=1), REFERENCE)
    np.testing.assert_equal(predicted(tmp_path, swapped), predicted(run, data))
    np.testing.assert_equal(*(submission(Smoothing.fit(each), each) for each in (data, swapped)))


def test_a_stored_run_predicts_what_it_scored(run):
    data = small()
    rates = predicted(run, data)
    assert rates["eval_rates_heldout_forward"].shape == (3, 6, 2)
    stored = json.loads((run / "metrics.json").read_text())["co-bps"]
    assert bits_per_spike(rates["eval_rates_heldout"], data.eval.heldout) == pytest.approx(stored, abs=1e-9)


def test_the_refit_serves_new_trials_but_never_those_it_was_trained_on(run):
    stored = Run.load(run)
    assert stored.uses_refit(small(seed=1)) and not stored.uses_refit(small())
    assert not np.allclose(*(predicted(run, small(), refit)["eval_rates_heldout"] for refit in (False, True)))


def test_an_ensemble_is_the_mean_of_its_members(run):
    ensemble, spikes = Run.load(run).ensemble(backend="reference"), small().eval.heldin
    first, second = (type(ensemble)([member], 5)(spikes) for member in ensemble.members)
    assert not np.allclose(first.main, second.main)
    np.testing.assert_allclose(ensemble(spikes).main, (first.main + second.main) / 2, rtol=1e-5)
    assert ensemble(spikes).latents.shape == (3, 14, 8)
    with pytest.raises(SnnError, match="70 ms of 6 held-in neurons"):
        ensemble(spikes[..., 1:])


@pytest.mark.parametrize("causal", [True, False])
def test_only_a_causal_model_ignores_later_spikes(tmp_path, causal):
    fit(small(forward_bins=0), tmp_path, replace(TINY, causal=causal, cells=128, clock=0), REFERENCE)
    ensemble, spikes = Run.load(tmp_path).ensemble(backend="reference"), np.ones((1, 20, 6))
    changed = spikes.copy()
    changed[:, 11:] = 9
    before, after = ensemble(spikes), ensemble(changed)
    assert np.array_equal(before.main[:, :11], after.main[:, :11]) == causal
    assert not np.array_equal(before.main, after.main) and before.forward is None


def test_the_forecast_runs_without_input(run):
    ensemble, seen = Run.load(run).ensemble(backend="reference"), {}
    ensemble.members[0].forward_net.register_forward_pre_hook(lambda _, arguments: seen.update(arguments[0]))
    ensemble(small().eval.heldin)
    assert seen.keys() == {"evidence", "clock", "future"}
    assert all(values[:-2].any() and not values[-2:].any() for values in seen.values())


def test_a_recorded_neuron_is_never_both_shown_and_scored():
    examples = Examples(TrainingSet.of(small().train, 5, 20), TINY, torch.Generator().manual_seed(0))
    batch = examples.batch(torch.arange(9))
    assert batch.gain.any() and batch.weight[:4, :, :6].any()
    assert not (batch.weight[:4, :, :6] * batch.gain).any()


def test_templates_recover_rates_from_single_trials_and_fill_gaps():
    data, truth = generate_reaching(trials=320)
    counts, exposure = np.concatenate([data.eval.heldin, data.eval.heldout], 2), np.ones(truth.main.shape, np.float32)
    counts[::2, 25:] = exposure[::2, 25:] = 0
    templates = fit_templates(counts, exposure, 20, reach=0.85, variance=0.9)
    for part in (np.s_[:], np.s_[::2, 25:]):
        assert np.corrcoef(templates[part].ravel(), np.log(truth.main[part]).ravel())[0, 1] > 0.85


def test_fitting_leaves_global_generators_and_earlier_runs_alone(run, tmp_path):
    state = torch.get_rng_state()
    fit(small(), tmp_path, TINY, REFERENCE)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(SnnError, match="not empty"):
        fit(small(), run, TINY, REFERENCE)


def test_a_changed_or_newer_run_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.copy(copy / "refit-0" / "last.ckpt", copy / "member-0" / "last.ckpt")
    with pytest.raises(SnnError, match=r"not the checkpoint that run\.json lists"):
        Run.load(copy).ensemble()
    (copy / "run.json").write_text('{"format": 99}')
    with pytest.raises(SnnError, match="format 99"):
        Run.load(copy)


def test_any_network_with_a_rate_output_gives_rates_per_bin():
    net = snn.Network("linear", dt=2.5 * snn.ms)
    weight = np.random.default_rng(0).random((6, 8)) / 10
    counts = net.input("x", shape=("time", "batch", 6), signal_type="continuous")
    output = net.output("y", snn.ops.linear(counts, size=8, name="map", weight=weight))
    recipe, data = TrainSpec([PoissonLikelihood(prediction=output, target="counts")]), small()
    drive = np.nan_to_num(data.eval.heldin) @ weight
    plain, fitted = (snn.Model(snn.compile(net, training=each), backend="reference") for each in (None, recipe))
    np.testing.assert_allclose(BundleRates(plain, 5, log=False)(data.eval.heldin).main, drive, atol=1e-6)
    np.testing.assert_allclose(BundleRates(fitted, 5)(data.eval.heldin).main, np.exp(drive) + 1, rtol=1e-5)
    scores = report(data.target, submission(BundleRates(fitted, 5, forward_bins=6), data)).scores
    assert list(scores[data.dataset]) == ["co-bps", "fp-bps"]
    with pytest.raises(SnnError, match="say whether output 'y' holds log rates"):
        BundleRates(plain, 5)(data.eval.heldin)
    with pytest.raises(SnnError, match="does not divide the bin width"):
        BundleRates(fitted, 6)(data.eval.heldin)


def test_every_dataset_has_a_recipe_and_bad_settings_are_named(tmp_path):
    assert all(isinstance(Settings.recipe(name), Settings) for name in (*DATASETS, "custom"))
    path = tmp_path / "settings.yaml"
    path.write_text("lr: 1e-3\n")
    assert Settings.load(path) == Settings(lr=0.001)
    for text, message in (
        ("celss: 3", "celss"),
        ("cells: 0", "'cells'"),
        ("mask: 1", "'mask'"),
        ("a: [", "valid YAML"),
    ):
        path.write_text(text)
        with pytest.raises(SnnError, match=message):
            Settings.load(path)
