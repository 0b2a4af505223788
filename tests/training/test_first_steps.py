"""What a new user tries first."""

from dataclasses import replace

import numpy as np
import pytest

import snn
from snn.errors import SnnError
from snn.storage import read_checkpoint
from tests.training.tiny import assert_identical, run, tiny_bundle, tiny_network, tiny_spec


def test_without_validation_the_training_loss_selects_the_best_checkpoint(tmp_path):
    result = run(tiny_spec(tmp_path, validation_binding=None), out_dir=tmp_path / "run", epochs=3)
    assert result.metrics["monitor"] == "train_loss"
    assert result.metrics["best"] == min(result.history, key=lambda row: row["train_loss"])
    assert_identical(read_checkpoint(result.best_checkpoint)["snnfuse"]["weights"], result.best_parameters)


def test_without_validation_a_validation_metric_cannot_select(tmp_path):
    with pytest.raises(SnnError, match="cannot select on 'val_accuracy'"):
        run(tiny_spec(tmp_path, validation_binding=None), monitor="val_accuracy")


def test_a_resumed_run_goes_on_selecting_by_the_same_metric(tmp_path):
    spec = tiny_spec(tmp_path)
    first = run(spec, out_dir=tmp_path / "run", monitor="val_accuracy")
    resumed = run(replace(spec, checkpoint=first.last_checkpoint), out_dir=tmp_path / "run", epochs=2)
    assert resumed.metrics["monitor"] == "val_accuracy"


def test_a_star_import_brings_the_public_names():
    names = {}
    exec("from snn.training import *", names)
    assert {"TrainSpec", "CrossEntropy", "train"} <= names.keys()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: run(tiny_bundle()), "expected an snn.ExecutionSpec"),
        (lambda: run(snn.ExecutionSpec(bundle=tiny_network())), "from snn.compile"),
        (lambda: snn.ExecutionSpec(inputs=np.zeros((2, 2))), "inputs must map ids to arrays"),
        (lambda: snn.ExecutionSpec(targets=np.zeros(2)), "targets must map ids to arrays"),
        (lambda: snn.ExecutionSpec(dataset_binding="train.npz"), "must be an snn.DatasetSnapshotBinding"),
        (lambda: snn.training.Trainer("unused", devices=0), "devices=0"),
        (lambda: snn.plot.learning_curves([{"epoch": 0}]), "out_dir or its metrics.csv"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(mistake, message):
    with pytest.raises(SnnError, match=message):
        mistake()


def test_a_finished_run_resumed_over_another_replaces_it(tmp_path):
    spec = tiny_spec(tmp_path)
    finished = run(spec, out_dir=tmp_path / "finished")
    run(replace(spec, seed=1), out_dir=tmp_path / "other")
    copied = run(replace(spec, checkpoint=finished.last_checkpoint), out_dir=tmp_path / "other", overwrite=True)
    assert copied.history == finished.history
    assert_identical(copied.best_parameters, finished.best_parameters)
