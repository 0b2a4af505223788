"""Run folders of release 0.1, which kept no scheduler's state, no averaged weights and no record of its files.

Both runs trained `tiny_bundle` under a cosine schedule, in batches of 4. "averaged" ran for 2 epochs with
`EMAWeightAveraging(decay=0.7)`. "stopped" ended at `max_steps=4`, one update into its second epoch.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

import snn
from snn.training import SpikingModule
from tests.training.tiny import run


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "runs-0.1", tmp_path / "project"))


def snapshot(split):
    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=16, max_rate_hz=400)
    return snn.DatasetSnapshotBinding(f"{split}.npz", "x", "tiny", split, encoder, target_id="label")


def test_a_stored_checkpoint_gives_the_averaged_weights_that_were_scored():
    spec = snn.ExecutionSpec(checkpoint="averaged/best.ckpt", dataset_binding=snapshot("validation"), device="cpu")
    loss = torch.nn.functional.cross_entropy(snn.simulate(spec).outputs["logits"], torch.arange(5) % 3)
    best = json.loads(Path("averaged/metrics.json").read_text())["best"]
    assert loss.item() == pytest.approx(best["val_loss"], rel=1e-5)


@pytest.mark.parametrize("folder", ["averaged", "stopped"])
def test_a_stored_run_resumes_in_its_folder_where_it_stopped_and_on_its_schedule(folder):
    def train(spec, **options):
        callbacks = [EMAWeightAveraging(decay=0.7)] if folder == "averaged" else []
        return run(spec, epochs=3, batch_size=4, trainer={"callbacks": callbacks}, **options)

    bundle = SpikingModule.load_from_checkpoint(f"{folder}/last.ckpt").model.bundle
    data = {"dataset_binding": snapshot("train"), "validation_binding": snapshot("validation")}
    spec = snn.ExecutionSpec(bundle=bundle, backend="reference", device="cpu", **data)
    resumed = train(replace(spec, checkpoint=f"{folder}/last.ckpt"), out_dir=folder)
    torch.testing.assert_close(resumed.parameters, train(spec).parameters)
    assert (resumed.history[0]["epoch"], resumed.metrics["epochs"], resumed.metrics["updates"]) == (0, 3, 9)
