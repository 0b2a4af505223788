"""A run's folder: one run at a time, and nothing lost to a run that fails."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback

import snn
from tests.training.tiny import contents, run, tiny_spec


def test_a_second_run_is_refused_while_the_first_has_written_nothing_yet(tmp_path):
    spec, out, refusals = tiny_spec(tmp_path), tmp_path / "run", []

    class Rival(Callback):
        def on_train_start(self, *_):
            with ThreadPoolExecutor() as other:
                refusals.append(other.submit(run, spec, out_dir=out, overwrite=True).exception())

    run(spec, out_dir=out, trainer={"callbacks": [Rival()]})
    assert "another run is writing" in str(refusals[0])


def test_a_refused_request_leaves_a_finished_run_untouched(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    finished = run(spec, out_dir=out, tensorboard=True)
    before = contents(out)
    for fields, options, message in (
        ({"dataset_binding": replace(spec.dataset_binding, target_id="y")}, {}, "needs the target"),
        ({"checkpoint": finished.last_checkpoint, "seed": 1}, {}, "another run"),
        ({}, {"monitor": "val_acc"}, "cannot select"),
        ({}, {"initial_weights": finished.best_checkpoint}, "one of the inputs"),
    ):
        with pytest.raises(snn.SnnError, match=message):
            run(replace(spec, **fields), out_dir=out, overwrite=True, tensorboard=True, **options)
        assert contents(out) == before


def test_overwriting_keeps_the_files_that_a_user_put_there(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    out.mkdir()
    (out / "config.yaml").write_text("mine")
    (out / "metrics.csv").write_text("mine")
    with pytest.raises(snn.SnnError, match=r"metrics\.csv is not a result"):
        run(spec, out_dir=out, overwrite=True)
    (out / "metrics.csv").rename(out / "mine.csv")
    run(spec, out_dir=out, overwrite=True)
    assert (out / "config.yaml").read_text() == (out / "mine.csv").read_text() == "mine"


def test_a_full_disk_is_named_and_the_earlier_run_stays(tmp_path, monkeypatch):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    run(spec, out_dir=out)
    before = contents(out)

    def save_to_a_full_disk(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", save_to_a_full_disk)
    with pytest.raises(snn.SnnError, match=f"cannot write .*run: {os.strerror(errno.ENOSPC)}"):
        run(replace(spec, seed=1), out_dir=out, overwrite=True)
    assert contents(out) == before
