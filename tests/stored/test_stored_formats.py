"""Files that a release wrote must open in every later one. Add a folder for each new format; never rewrite one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.training import train

STORED = Path(__file__).parent


@pytest.fixture(params=sorted(path.parent for path in STORED.glob("v*/last.ckpt")), ids=lambda folder: folder.name)
def project(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "project"))


def snapshot():
    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=30, max_rate_hz=200)
    return snn.DatasetSnapshotBinding("snapshot.npz", "x", "stored", "train", encoder, target_id="label")


def test_a_stored_bundle_checkpoint_and_snapshot_give_the_stored_results_and_state(project):
    spec = snn.ExecutionSpec(bundle="bundle", checkpoint="last.ckpt", dataset_binding=snapshot(), device="cpu")
    result, state = snn.simulate(spec), snn.load_runtime_state("state.npz")
    spikes = np.load("run/recording.npz")["hidden"]
    assert spikes.any() and np.array_equal(result.recordings["hidden"], spikes)
    np.testing.assert_allclose(result.outputs["y"], np.load("run/outputs.npz")["y"], rtol=1e-5)
    torch.testing.assert_close(dict(result.runtime_state.variables), dict(state.variables))
    assert snn.simulate(spec, runtime_state=state).runtime_state.completed_steps == 60


def test_a_stored_checkpoint_resumes(project):
    spec = snn.ExecutionSpec(bundle="bundle", checkpoint="last.ckpt", dataset_binding=snapshot(), device="cpu")
    assert [row["epoch"] for row in train(spec, epochs=2, progress=False).history] == [0, 1]


def test_a_version_2_state_continues_its_noise():
    model, x = snn.Model(snn.load_bundle(STORED / "v2/bundle")), (torch.arange(240) % 7 == 0).view(20, 2, 6)
    run = model({"x": x[10:]}, snn.load_runtime_state(STORED / "v2/state.npz"))
    np.testing.assert_allclose(run.state["h.voltage"].detach(), np.load(STORED / "v2/voltage.npy"), rtol=1e-5)
