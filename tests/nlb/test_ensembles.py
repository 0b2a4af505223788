import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.errors import SnnError
from snn.nlb import Options, Run, fit
from snn.nlb.fitting import ensembles
from tests.nlb.test_models import REFERENCE, TINY, predicted, small

THREE = replace(TINY, members=2, template_members=1)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    fit(small(), folder, THREE, REFERENCE, refit=True)
    return folder


@pytest.fixture
def allow(monkeypatch):
    """Lets a number of members train, and interrupts the next. It returns the list of those that trained."""
    train = ensembles.train_member

    def allow(count):
        def counted(member, *rest):
            if len(trained) == count:
                raise KeyboardInterrupt
            trained.append(member)
            return train(member, *rest)

        trained = []
        monkeypatch.setattr(ensembles, "train_member", counted)
        return trained

    return allow


@pytest.mark.parametrize("finished", [2, 4])
def test_an_interrupted_fit_trains_only_what_is_left_and_ends_with_the_same_bits(whole, tmp_path, allow, finished):
    allow(finished)
    with pytest.raises(KeyboardInterrupt):
        fit(small(), tmp_path, THREE, REFERENCE, refit=True)
    trained = allow(6)
    fit(small(), tmp_path, THREE, REFERENCE, refit=True)
    assert len(trained) == 6 - finished
    for refit in False, True:
        np.testing.assert_equal(predicted(tmp_path, small(), refit), predicted(whole, small(), refit))
    assert {file.name for file in tmp_path.iterdir()} == {file.name for file in whole.iterdir()}
    with pytest.raises(SnnError, match="not empty"):
        fit(small(), tmp_path, THREE, REFERENCE, refit=True)


@pytest.mark.parametrize("change", ["data", "settings", "seed", "damage"])
def test_a_kept_member_serves_only_the_same_request(tmp_path, allow, change):
    allow(1)
    with pytest.raises(KeyboardInterrupt):
        fit(small(), tmp_path, THREE, REFERENCE)
    (kept,) = tmp_path.rglob("*.ckpt")
    if change == "damage":
        kept.write_bytes(kept.read_bytes()[:-100])
    trained, settings = allow(1), replace(TINY, lr=0.01) if change == "settings" else TINY
    fit(small(seed=int(change == "data")), tmp_path, settings, replace(REFERENCE, seed=int(change == "seed")))
    assert len(trained) == 1


def test_members_trained_in_other_processes_are_those_trained_in_this_one(whole, tmp_path, monkeypatch, allow):
    monkeypatch.setattr(ensembles, "_FEWEST_UPDATES_TO_SHARE", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    allow(0)  # None may train here.
    fit(small(), tmp_path, THREE, REFERENCE)
    ours, theirs = (predicted(folder, small())["eval_rates_heldout"] for folder in (whole, tmp_path))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_run_records_its_seed_data_and_losses(whole):
    made = json.loads((whole / "run.json").read_text())["provenance"]
    assert made["seeds"] == {"fit": 0} and made["dt_ms"] == 20 and "train_spikes_heldout" in made["data"]
    step, loss = np.loadtxt(whole / "member-2" / "metrics.csv", delimiter=",", skiprows=1)
    assert step == 3 and np.isfinite(loss)


def test_the_fused_kernels_give_the_rates_of_the_reference(whole):
    fused, plain = (Run.load(whole).ensemble(backend=name)(small().eval.heldin) for name in ("cpu", "reference"))
    np.testing.assert_allclose(fused.forward, plain.forward, rtol=1e-4)


def test_templates_of_very_long_trials_are_refused_before_anything_is_written(tmp_path):
    data = small()
    long = replace(data, train=data.train[:2], eval=data.eval[:1])
    for trials in long.train, long.eval:
        vars(trials).update(heldin=trials.heldin.repeat(600, 1), heldout=trials.heldout.repeat(600, 1))
    with pytest.raises(SnnError, match="templates allow 2000"):
        fit(long, tmp_path / "run", THREE, Options())
    assert not (tmp_path / "run").exists()
