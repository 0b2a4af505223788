"""Lightning's own features, used with our trainer."""

import json
from dataclasses import replace

import pytest
import yaml
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

import snn
from snn.storage import read_checkpoint
from snn.training import AdamW, SpikingModule, StepSchedule, Trainer
from tests.training.tiny import QUIET, assert_identical, parts, run, simulated_loss, tiny_bundle, tiny_spec


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.7)]},
        lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.7, update_starting_at_epoch=0)]},
        lambda: {"val_check_interval": 2},
        lambda: {"val_check_interval": 2, "callbacks": [callbacks.WeightAveraging()]},
    ],
    ids=["averaging", "averaging after validation", "validation within epochs", "both"],
)
def test_every_route_gives_the_weights_that_were_scored(tmp_path, settings):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    result = run(spec, epochs=2, out_dir=out, trainer=settings())
    best, score = result.best_checkpoint, result.metrics["best"]["val_loss"]
    assert score == min(row["val_loss"] for row in result.history if "val_loss" in row) == simulated_loss(spec, best)
    if "val_loss" in result.metrics["last"]:
        assert result.metrics["last"]["val_loss"] == simulated_loss(spec, result.last_checkpoint)
    assert_identical(SpikingModule.load_from_checkpoint(best).model.weights(), result.best_parameters)
    assert_identical(SpikingModule.load_from_checkpoint(result.last_checkpoint).model.weights(), result.parameters)
    still = replace(spec, bundle=tiny_bundle(optimizer=AdamW(lr=1e-30)))
    assert_identical(run(still, initial_weights=best).parameters, result.best_parameters)
    finished = run(replace(spec, checkpoint=result.last_checkpoint), epochs=2, out_dir=out, trainer=settings())
    assert_identical(finished.parameters, result.parameters)

    module, data = parts(spec)
    trainer = Trainer(tmp_path / "by hand", max_epochs=2, **QUIET, **settings())
    trainer.fit(module, datamodule=data)
    assert trainer.test(module, datamodule=data, ckpt_path="best")[0]["test_loss"] == pytest.approx(score, rel=1e-6)
    assert trainer.validate(module, datamodule=data, ckpt_path="best")[0]["val_loss"] == pytest.approx(score, rel=1e-6)


def test_a_callers_weights_only_checkpoint_holds_the_average_and_decides_what_is_best(tmp_path):
    spec = tiny_spec(tmp_path)
    worst = callbacks.ModelCheckpoint(tmp_path / "own", monitor="val_loss", mode="max", save_weights_only=True)
    module, data = parts(spec)
    trainer = Trainer(tmp_path / "run", max_epochs=3, callbacks=[callbacks.WeightAveraging(), worst], **QUIET)
    trainer.fit(module, datamodule=data)
    assert worst.best_model_score.item() == simulated_loss(spec, worst.best_model_path)
    assert trainer.test(datamodule=data, ckpt_path="best")[0]["test_loss"] == worst.best_model_score.item()
    with pytest.raises(snn.SnnError, match="weights only"):
        run(replace(spec, checkpoint=worst.best_model_path), epochs=3)


def test_a_callers_checkpoints_can_share_the_folder_but_not_the_name_of_the_best(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    with pytest.raises(snn.SnnError, match="another filename"):
        run(spec, out_dir=out, trainer={"callbacks": [callbacks.ModelCheckpoint(out, "best")]})
    own = callbacks.ModelCheckpoint(out, save_last=True)
    result = run(spec, epochs=2, out_dir=out, trainer={"callbacks": [own]})
    assert_identical(read_checkpoint(own.last_model_path)["snnfuse"]["weights"], result.parameters)


def test_best_and_last_are_found_by_name_in_a_new_trainer(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    module, data = parts(spec)
    for name in ("best", "last"):
        with pytest.raises(snn.SnnError, match=rf"{name}\.ckpt"):
            Trainer(out, **QUIET).test(module, datamodule=data, ckpt_path=name)
    Trainer(out, monitor="val_loss", mode="max", max_epochs=2, **QUIET).fit(module, datamodule=data)
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["best"] != metrics["last"]
    for name in ("best", "last"):
        scores = Trainer(out, **QUIET).test(parts(spec)[0], datamodule=data, ckpt_path=name)
        assert scores[0]["test_loss"] == pytest.approx(metrics[name]["val_loss"], rel=1e-6)
    resumed = Trainer(out, max_epochs=3, **QUIET)
    resumed.fit(parts(spec)[0], datamodule=data, ckpt_path="best")
    assert resumed.checkpoints.best == metrics["best"]  # It still takes the highest loss for the best.
    assert resumed.checkpoint_callback.best_model_path == str((out / "best.ckpt").resolve())
    assert resumed.checkpoint_callback.best_model_score == pytest.approx(metrics["best"]["val_loss"])


def test_a_fast_dev_run_makes_its_updates_and_touches_no_file(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    result = run(spec, out_dir=out, tensorboard=True, trainer={"fast_dev_run": 2})
    assert [(row["step"], row["train_samples"], row["val_samples"]) for row in result.history] == [(2, 8, 5)]
    assert (result.last_checkpoint, result.best_checkpoint, out.exists()) == (None, None, False)
    run(spec, out_dir=out)
    before = {file: file.read_bytes() for file in out.iterdir()}
    (module, data), trainer = parts(spec), Trainer(out, fast_dev_run=True, **QUIET)
    trainer.fit(module, datamodule=data)
    assert trainer.test(module, datamodule=data)[0]["test_samples"] == 4
    assert {file: file.read_bytes() for file in out.iterdir()} == before


@pytest.mark.parametrize(("interval", "rates"), [(None, [0.05] * 3 + [0.025] * 3), ("epoch", [0.05, 0.025])])
def test_the_learning_rate_monitor_logs_the_rate_of_each_update(tmp_path, interval, rates):
    spec = tiny_spec(tmp_path, tiny_bundle(schedule=StepSchedule(gamma=0.5), epochs=2))
    monitor = callbacks.LearningRateMonitor(interval)
    run(spec, trainer={"callbacks": [monitor], "logger": CSVLogger(tmp_path), "log_every_n_steps": 1})
    assert monitor.lrs == {"lr-AdamW": rates}


def test_loggers_get_the_hyperparameters_and_hear_of_each_checkpoint(tmp_path):
    heard = []

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, saver):
            assert isinstance(saver, callbacks.ModelCheckpoint)
            steps = (read_checkpoint(path)["global_step"] for path in (saver.best_model_path, saver.last_model_path))
            heard.append((*steps, saver.monitor, saver.best_model_score.item()))

    logger = Uploader(tmp_path)
    result = run(tiny_spec(tmp_path, seed=5), epochs=2, trainer={"logger": logger})
    best = result.metrics["best"]
    assert heard[-1] == (best["step"], 6, "val_loss", pytest.approx(best["val_loss"]))
    logged = yaml.safe_load((tmp_path / "lightning_logs" / "version_0" / "hparams.yaml").read_text())
    assert (logged["seed"], logged["batch_size"], logged["recipe"]["optimizer"]["lr"]) == (5, 4, 0.05)


def test_stochastic_weight_averaging_controls_the_learning_rate(tmp_path):
    spec = tiny_spec(tmp_path, tiny_bundle(schedule=StepSchedule(gamma=0.5), epochs=3))
    averaging = callbacks.StochasticWeightAveraging(0.2, swa_epoch_start=1, annealing_epochs=1)
    with pytest.warns(UserWarning, match="SWA is currently only supported every epoch"):
        result = run(spec, out_dir=tmp_path / "run", trainer={"callbacks": [averaging]})
    assert read_checkpoint(result.last_checkpoint)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.2
    assert result.metrics["best"]["val_loss"] == simulated_loss(spec, result.best_checkpoint)


@pytest.mark.parametrize("strategy", ["ddp_spawn", DDPStrategy(start_method="spawn")])
def test_a_strategy_that_trains_in_child_processes_is_refused_before_it_starts(tmp_path, strategy):
    with pytest.raises(snn.SnnError, match='Use strategy="ddp"'):
        run(tiny_spec(tmp_path), out_dir=tmp_path / "run", trainer={"strategy": strategy, "devices": 2})
    assert not (tmp_path / "run").exists()
