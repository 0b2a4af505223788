import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging, LambdaCallback, ModelCheckpoint, Timer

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


class OutOfTime(Timer):
    """The callback behind `max_time`, with a clock that counts batches."""

    def __init__(self, batches):
        super().__init__({"seconds": batches}, verbose=False)
        self.batches = 0

    state_key = "Timer"

    def time_elapsed(self, stage="train"):
        return self.batches

    def on_train_batch_start(self, *_):
        self.batches += 1


SETTINGS = {
    "plain": lambda: {},
    "validation within epochs": lambda: {"val_check_interval": 2},
    "accumulation": lambda: {"accumulate_grad_batches": 2, "val_check_interval": 1},
    "averaging": lambda: {"callbacks": [EMAWeightAveraging(decay=0.7, update_starting_at_epoch=0)]},
    "fewer batches, rare validation": lambda: {"limit_train_batches": 2, "check_val_every_n_epoch": 2},
}


def assert_same_run(resumed, whole):
    assert_identical(resumed.parameters, whole.parameters)
    assert_identical(resumed.best_parameters, whole.best_parameters)
    assert resumed.history == whole.history
    for key in ("best", "last", "epochs", "updates", "stopped_early"):
        assert resumed.metrics[key] == whole.metrics[key]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("limit", ["max_steps", "max_time"])
def test_a_run_stopped_after_every_batch_ends_like_an_uninterrupted_one(tmp_path, setting, limit):
    spec, out, settings = noisy_spec(tmp_path), tmp_path / "run", SETTINGS[setting]
    whole, checkpoint = run(spec, epochs=2, trainer=settings()), None
    for stop in range(1, whole.metrics["updates"]):
        trainer = settings()
        if limit == "max_steps":
            trainer["max_steps"] = stop
        else:  # Under accumulation, the first and third stops come with a gradient half summed.
            batches = min(stop, 2) if setting == "accumulation" else 1
            trainer["callbacks"] = [*trainer.get("callbacks", ()), OutOfTime(batches)]
        checkpoint = run(replace(spec, checkpoint=checkpoint), epochs=2, out_dir=out, trainer=trainer).last_checkpoint
    assert_same_run(run(replace(spec, checkpoint=checkpoint), epochs=2, out_dir=out, trainer=settings()), whole)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_best_checkpoint_resumes_too(tmp_path, setting):
    spec, settings = noisy_spec(tmp_path), SETTINGS[setting]
    first = run(spec, epochs=2, out_dir=tmp_path / "run", trainer=settings())
    resumed = run(replace(spec, checkpoint=first.best_checkpoint), epochs=4, trainer=settings())
    assert_same_run(resumed, run(spec, epochs=4, trainer=settings()))


def test_a_run_stopped_in_its_first_epoch_reports_what_it_did(tmp_path):
    spec = tiny_spec(tmp_path, validation_binding=None)
    result = run(spec, out_dir=tmp_path / "run", trainer={"max_steps": 2})
    assert [(row["step"], row["train_samples"]) for row in result.history] == [(2, 8)]
    assert result.metrics["best"] == result.history[0]
    assert_identical(read_checkpoint(result.best_checkpoint)["snnfuse"]["weights"], result.parameters)
    assert result.gradients.keys() == result.parameters.keys()


def test_patience_is_spent_at_the_same_epoch_after_a_stop(tmp_path):
    spec = tiny_spec(tmp_path)
    options = {"epochs": 9, "patience": 1, "monitor": "val_samples"}  # only a lower loss breaks the tie
    spec = replace(spec, bundle=tiny_bundle(optimizer=AdamW(lr=1e-30)))
    whole = run(spec, trainer={"val_check_interval": 1}, **options)
    stopped = run(spec, out_dir=tmp_path / "run", trainer={"val_check_interval": 1, "max_steps": 4}, **options)
    resumed = run(replace(spec, checkpoint=stopped.last_checkpoint), trainer={"val_check_interval": 1}, **options)
    assert_same_run(resumed, whole)
    assert (whole.metrics["updates"], whole.metrics["stopped_early"]) == (6, True)


@pytest.mark.skipif(sys.platform == "win32", reason="Lightning does not handle SIGTERM on Windows")
def test_a_terminated_run_exits_with_a_failure_and_resumes(tmp_path):
    def terminate(trainer, _):
        if trainer.global_step == 4:
            signal.raise_signal(signal.SIGTERM)

    spec, out = noisy_spec(tmp_path), tmp_path / "run"
    with pytest.raises(SystemExit) as stop:
        run(spec, epochs=2, out_dir=out, trainer={"callbacks": [LambdaCallback(on_after_backward=terminate)]})
    assert stop.value.code == 143
    assert not (out / "metrics.json").exists()
    assert_same_run(run(replace(spec, checkpoint=out / "last.ckpt"), epochs=2, out_dir=out), run(spec, epochs=2))


class Killed(Exception):
    """Stands for the end of the process."""


class Preempted(Callback):
    """Sends this process SLURM's warning in the middle of an update, and ends the run at the next batch."""

    def __init__(self, update, warning=True):
        self.update, self.warning = update, warning

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.update - 1 and self.warning:
            signal.raise_signal(signal.SIGUSR1)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.update:
            raise Killed


@pytest.fixture
def scontrol_calls(tmp_path, monkeypatch):
    """Puts the test in a mock SLURM job, and returns the file that lists the calls of its `scontrol`."""
    if sys.platform == "win32":
        pytest.skip("Windows has no SLURM signals")
    (script := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path / "calls"}"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    job = {"JOB_ID": "77", "JOB_NAME": "train", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return tmp_path / "calls"


@pytest.mark.parametrize(("update", "overwrite"), [(1, False), (2, True), (3, False)])
def test_a_job_that_slurm_requeues_resumes_from_the_update_it_was_making(tmp_path, scontrol_calls, update, overwrite):
    spec, out, trainer = noisy_spec(tmp_path), tmp_path / "run", {"val_check_interval": 2}
    with pytest.raises(Killed):
        run(spec, epochs=2, out_dir=out, overwrite=overwrite, trainer=trainer | {"callbacks": [Preempted(update)]})
    assert scontrol_calls.read_text() == "requeue 77\n"
    assert read_checkpoint(out / "last.ckpt")["global_step"] == update
    assert not list(out.glob("hpc*"))
    from_the_start = Preempted(0)  # would end a run that began again
    resumed = run(spec, epochs=2, out_dir=out, overwrite=overwrite, trainer=trainer | {"callbacks": [from_the_start]})
    assert_same_run(resumed, run(spec, epochs=2, trainer=trainer))


def test_a_job_restarted_without_warning_resumes_and_another_job_does_not(tmp_path, scontrol_calls, monkeypatch):
    spec, out = noisy_spec(tmp_path), tmp_path / "run"
    with pytest.raises(Killed):
        run(spec, epochs=2, out_dir=out, trainer={"callbacks": [Preempted(4, warning=False)]})
    for job, restarts in (("77", "0"), ("78", "1")):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        with pytest.raises(snn.SnnError, match="not empty"):
            run(spec, epochs=2, out_dir=out)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert_same_run(run(spec, epochs=2, out_dir=out, trainer={"callbacks": [Preempted(0)]}), run(spec, epochs=2))
    assert not scontrol_calls.exists()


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
