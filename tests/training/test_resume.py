import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import snn
from snn.storage import read_checkpoint
from snn.training import AdamW, CosineSchedule
from tests.training.tiny import assert_identical, run, tiny_bundle, tiny_network, tiny_snapshot, tiny_spec

KILLED_WHILE_SAVING = """
import os, signal, sys
from pathlib import Path
import torch
from tests.training.test_resume import noisy_spec
from tests.training.tiny import run

def save_half_and_die(checkpoint, file, save=torch.save):
    save(checkpoint, file)
    if checkpoint["epoch"] == 2:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_half_and_die
folder = Path(sys.argv[1])
run(noisy_spec(folder, "cpu"), epochs=3, out_dir=folder / "run")
"""


def noisy_spec(folder, backend="reference"):
    """A run that uses every source of randomness: order, encoding, augmentation and membrane noise."""
    bundle = tiny_bundle(tiny_network(snn.LIF(noise_mv=1.0)), schedule=CosineSchedule(epochs=5), gradient_clip=1)
    binding = tiny_snapshot(folder / "noisy.npz", channel_dropout=0.2)
    return tiny_spec(folder, bundle, dataset_binding=binding, backend=backend, seed=3)


def test_a_run_killed_while_saving_resumes_bit_identically_after_a_move_and_with_more_epochs(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, old], cwd=Path(__file__).parents[2], timeout=300
    )
    assert killed.returncode == -signal.SIGKILL
    assert read_checkpoint(old / "run" / "last.ckpt")["epoch"] == 1
    assert read_checkpoint(old / "run" / "best.ckpt")["epoch"] <= 1
    old.rename(new)
    spec = noisy_spec(new, "cpu")
    resumed = run(replace(spec, checkpoint=new / "run" / "last.ckpt"), epochs=5, out_dir=new / "run")
    whole = run(spec, epochs=5, out_dir=tmp_path / "whole")
    assert_identical(resumed.parameters, whole.parameters)
    assert_identical(resumed.best_parameters, whole.best_parameters)
    assert (new / "run" / "metrics.csv").read_text() == (tmp_path / "whole" / "metrics.csv").read_text()


@pytest.mark.parametrize("step", [4, 6])
def test_a_checkpoint_from_within_an_epoch_resumes_bit_identically(tmp_path, step):
    spec = noisy_spec(tmp_path)
    every_step = ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = run(spec, epochs=3, trainer={"callbacks": [every_step]})
    resumed = run(replace(spec, checkpoint=tmp_path / "steps" / f"step={step}.ckpt"), epochs=3)
    assert_identical(resumed.parameters, whole.parameters)


def test_resuming_into_another_folder_brings_the_best_checkpoint_along(tmp_path):
    spec = tiny_spec(tmp_path, validation_binding=None)
    first = run(spec, epochs=2, out_dir=tmp_path / "first", monitor="train_samples")  # never improves
    resumed = replace(spec, bundle=None, checkpoint=first.last_checkpoint)
    for epochs in (2, 3):
        second = run(resumed, epochs=epochs, out_dir=tmp_path / f"to {epochs}", monitor="train_samples")
        assert second.best_checkpoint.read_bytes() == first.best_checkpoint.read_bytes()
        assert_identical(second.parameters, run(spec, epochs=epochs).parameters)


def test_a_refusal_to_resume_names_the_field_that_differs(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    spec = replace(spec, checkpoint=run(spec, out_dir=out).last_checkpoint)
    before = spec.checkpoint.read_bytes()
    (tmp_path / "other").mkdir()
    for change, field in (
        ({"seed": 1}, r"seeds\.execution was 0 and is now 1"),
        ({"options": {"batch_size": 5}}, "batch_size was 4 and is now 5"),
        ({"bundle": tiny_bundle(optimizer=AdamW(lr=0.1))}, "recipe.*lr was 0.05"),
        ({"bundle": tiny_bundle(tiny_network(snn.LIF(threshold_mv=-51)))}, "graph.*threshold_mv"),
        ({"dataset_binding": tiny_snapshot(tmp_path / "other" / "train.npz", seed=9)}, r"source\.digest"),
        ({"validation_binding": None}, "validation"),
    ):
        with pytest.raises(snn.SnnError, match=field):
            run(replace(spec, **change), epochs=2, out_dir=out)
    assert spec.checkpoint.read_bytes() == before
    assert len(run(replace(spec, bundle=tiny_bundle(epochs=2)), out_dir=out).history) == 2


def test_a_newer_or_truncated_checkpoint_is_named(tmp_path):
    spec = tiny_spec(tmp_path)
    path = run(spec, out_dir=tmp_path / "run").last_checkpoint
    checkpoint = read_checkpoint(path)
    checkpoint["snnfuse"]["format"] = 2
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    (tmp_path / "cut.ckpt").write_bytes(path.read_bytes()[:-100])
    for name, message in (("newer", "format 2"), ("cut", "truncated")):
        with pytest.raises(snn.SnnError, match=message):
            run(replace(spec, checkpoint=tmp_path / f"{name}.ckpt"), epochs=2)


def test_initial_weights_start_a_new_run_under_another_recipe(tmp_path):
    first = run(tiny_spec(tmp_path), out_dir=tmp_path / "run")
    gentle = tiny_spec(tmp_path, tiny_bundle(optimizer=AdamW(lr=1e-9)))
    torch.testing.assert_close(run(gentle, initial_weights=first.last_checkpoint).parameters, first.parameters)
