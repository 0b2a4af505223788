import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import snn
from snn.cli import main
from snn.execution.flags import BACKENDS
from snn.storage import read_checkpoint
from snn.training import SpikeBudgetPenalty
from tests.training.tiny import STEPS, WIDTH, assert_identical, contents, run, tiny_bundle, tiny_snapshot, tiny_spec

ROOT = Path(__file__).parents[2]


def weights(path):
    return read_checkpoint(path)["snnfuse"]["weights"]


def train_flags(folder, bundle):
    bundle.write(folder / "bundle")
    text = f"""train --dataset-encoder rate-poisson --input-dataset-id tiny --input-split train --t-ms {2 * STEPS}
        --input-rate 400 --dataset-target-id label --batch-size 4 --backend reference --device cpu --no-tensorboard"""
    paths = {"bundle": "bundle", "dataset-file": "train.npz", "validation-file": "validation.npz", "out-dir": "run"}
    return [*text.split(), *(f"--{flag}={folder / name}" for flag, name in paths.items())]


@pytest.fixture
def config(tmp_path):
    pytest.importorskip("jsonargparse")
    tiny_spec(tmp_path)
    tiny_snapshot(tmp_path / "test.npz", samples=7, seed=2)
    data = {"dataset": "tiny", "encoder": "rate_poisson", "duration_ms": 2 * STEPS, "max_rate_hz": 400, "batch_size": 4}
    settings = {
        "model": {"network": "tests.training.tiny.tiny_bundle", "arguments": {"epochs": 2}, "backend": "reference"},
        "data": {"folder": str(tmp_path), **data},
        "trainer": {"out_dir": str(tmp_path / "fit"), "accelerator": "cpu", "tensorboard": False},
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return f"--config={tmp_path / 'tiny.yaml'}"


def test_the_three_doors_give_the_same_weights_and_resume(tmp_path, config):
    spec = tiny_spec(tmp_path)
    flags = train_flags(tmp_path, spec.bundle)
    main(flags)
    main([*flags, "--resume", "--epochs", "3"])
    main(["fit", config])
    main(["fit", f"--config={tmp_path / 'fit' / 'config.yaml'}", "--ckpt_path=last", "--trainer.max_epochs=3"])
    expected = run(spec, epochs=3).parameters
    assert_identical(weights(tmp_path / "run" / "last.ckpt"), expected)
    assert_identical(weights(tmp_path / "fit" / "last.ckpt"), expected)
    for command in (flags, ["fit", config]):
        with pytest.raises(SystemExit, match="not empty"):
            main(command)


def test_validate_test_and_predict_use_the_best_checkpoint(tmp_path, config):
    with pytest.raises(SystemExit, match=r"best\.ckpt"):
        main(["test", config])
    for command in ("fit", "validate", "test", "predict"):
        main([command, config])
    fitted, validated, tested = (
        json.loads((tmp_path / "fit" / f"{name}.json").read_text()) for name in ("metrics", "validation", "test")
    )
    assert validated["val_loss"] == fitted["best"]["val_loss"]
    with np.load(tmp_path / "fit" / "predictions.npz") as predictions:
        assert predictions["indices"].tolist() == list(range(7))
        loss = torch.nn.functional.cross_entropy(torch.tensor(predictions["output.logits"]), torch.arange(7) % 3)
    assert (tested["test_loss"], tested["test_samples"]) == (pytest.approx(loss.item(), rel=1e-5), 7)


def rename_lightnings_checkpoint_parser(monkeypatch):
    """Stands for a release of Lightning that has another name for the method which reads `--ckpt_path`."""
    from lightning.pytorch.cli import LightningCLI

    code = LightningCLI.__init__.__code__
    names = tuple("_renamed" if name == "_parse_ckpt_path" else name for name in code.co_names)
    assert names != code.co_names
    monkeypatch.setattr(LightningCLI, "_renamed", LightningCLI._parse_ckpt_path, raising=False)
    monkeypatch.delattr(LightningCLI, "_parse_ckpt_path")
    monkeypatch.setattr(LightningCLI.__init__, "__code__", code.replace(co_names=names))


@pytest.mark.parametrize("renamed", [False, True])
def test_ckpt_path_imports_nothing_that_a_checkpoint_names(tmp_path, config, monkeypatch, renamed):
    if renamed:
        rename_lightnings_checkpoint_parser(monkeypatch)
    (tmp_path / "planted.py").write_text("class Module: pass\ndef build(): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    main(["fit", config])
    last, path = tmp_path / "fit" / "last.ckpt", tmp_path / "fit" / "planted.ckpt"
    checkpoint = read_checkpoint(last)
    assert not {"_class_path", "_instantiator"} & checkpoint["hyper_parameters"].keys()
    for planted in ({"_class_path": "planted.Module", "_instantiator": "planted.build"}, {"network": "planted.build"}):
        torch.save(checkpoint | {"hyper_parameters": planted, "datamodule_hyper_parameters": planted}, path)
        main(["test", config, f"--ckpt_path={path}"])
        snn.training.SpikingModule.load_from_checkpoint(path)
    for command in ("validate", "predict", "fit"):
        main([command, config, f"--ckpt_path={path}", "--trainer.max_epochs=3"])
    assert "planted" not in sys.modules
    assert read_checkpoint(last)["epoch"] == 2
    main(["test", config, "--import", "planted"])
    assert sys.modules.pop("planted")


def test_a_pickled_object_in_a_checkpoint_is_refused_even_if_weights_only_is_off(tmp_path, config):
    torch.save({"snnfuse": Path("an object")}, tmp_path / "pickled.ckpt")
    with pytest.raises(SystemExit, match="pickled Python objects"):
        main(["test", config, f"--ckpt_path={tmp_path / 'pickled.ckpt'}", "--weights_only=false"])


def test_dense_files_train_too(tmp_path):
    spikes, labels = np.random.default_rng(0).random((STEPS, 6, WIDTH)) < 0.5, np.arange(6) % 3
    np.save(tmp_path / "x.npy", spikes)
    np.save(tmp_path / "y.npy", labels)
    (bundle := tiny_bundle()).write(tmp_path / "bundle")
    paths = {"bundle": "bundle", "input-file": "x.npy", "target-file": "y.npy", "out-dir": "run"}
    main(["train", "--backend=reference", "--device=cpu", *(f"--{k}={tmp_path / v}" for k, v in paths.items())])
    data = {"inputs": {"x": torch.tensor(spikes)}, "targets": {"label": torch.tensor(labels)}}
    expected = run(snn.ExecutionSpec(bundle=bundle, backend="reference", device="cpu", **data)).parameters
    assert_identical(weights(tmp_path / "run" / "last.ckpt"), expected)


def test_two_ddp_processes_give_the_update_of_one_and_count_each_sample_once(tmp_path):
    bundle = tiny_bundle(regularizers=[SpikeBudgetPenalty(signals=["h.spikes"], ceiling_hz=9, strength=1e-4)])
    spec = tiny_spec(tmp_path, bundle)
    # Batches of 3 split unevenly, and the last of them leaves one process without a sample. So does validation's.
    tiny_snapshot(spec.validation_binding.path, samples=7, seed=1)
    command = [
        sys.executable,
        "-m",
        "snn",
        *train_flags(tmp_path, bundle),
        "--devices=2",
        "--batch-size=3",
        "--epochs=2",
    ]
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(command, cwd=ROOT, env=os.environ | loopback, check=True, timeout=300)
    alone = run(spec, batch_size=3, epochs=2)
    torch.testing.assert_close(weights(tmp_path / "run" / "last.ckpt"), alone.parameters, rtol=0, atol=1e-5)
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["processes"], metrics["last"]["val_samples"], metrics["last"]["train_samples"]) == (2, 7, 10)
    assert metrics["last"] == pytest.approx(alone.history[-1], rel=1e-4)
    assert metrics["confusion_matrix"] == alone.metrics["confusion_matrix"]


@pytest.mark.parametrize("command", ["data", "train", "fit", "demo"])
def test_help_shows_an_example(command, capsys):
    if command == "fit":
        pytest.importorskip("jsonargparse")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"snn {command}" in capsys.readouterr().out.split("example:")[1]


def test_resuming_a_finished_run_keeps_its_record(tmp_path, capsys):
    flags = train_flags(tmp_path, tiny_spec(tmp_path).bundle)
    main(flags)
    record, said = (tmp_path / "run" / "metrics.json").read_text(), capsys.readouterr().out
    main([*flags, "--resume"])
    assert (tmp_path / "run" / "metrics.json").read_text() == record
    assert capsys.readouterr().out == said


def test_a_checkpoint_gets_its_samples_encoded_as_in_training_unless_flags_say_otherwise(tmp_path):
    spec = tiny_spec(tmp_path)
    checkpoint = run(spec, out_dir=tmp_path / "run").last_checkpoint
    spec.bundle.write(tmp_path / "bundle")
    shared = [f"--load-weights={checkpoint}", f"--dataset-file={spec.dataset_binding.path}", "--input-dataset-id=tiny"]
    shared += ["--input-split=train", "--backend=reference", "--device=cpu", f"--bundle={tmp_path / 'bundle'}"]

    def encoder(command, *flags):
        main([command, *shared, f"--out-dir={tmp_path / command}", "--overwrite", *flags])
        protocol = json.loads((tmp_path / command / "metrics.json").read_text())["execution_protocol"]
        return [protocol["dataset_binding"]["encoder"].get(key) for key in ("kind", "duration_ms", "max_rate_hz")]

    assert encoder("sim") == encoder("train") == ["rate_poisson", 2 * STEPS, 400]
    assert encoder("sim", "--dataset-encoder=rate-poisson", "--t-ms=4") == ["rate_poisson", 4, 400]
    assert encoder("sim", "--dataset-encoder=latency") == ["latency", 200, None]


def test_augmentation_of_dense_files_is_refused_rather_than_dropped(tmp_path):
    tiny_bundle().write(tmp_path / "bundle")
    folders = [f"--bundle={tmp_path / 'bundle'}", f"--out-dir={tmp_path / 'run'}"]
    with pytest.raises(SystemExit, match="need a snapshot"):
        main(["train", *folders, "--input-file=x.npy", "--target-file=y.npy", "--channel-dropout=0.5"])


def test_a_recipe_may_spell_its_encoder_as_the_flags_do(tmp_path, config):
    main(["fit", config, "--data.encoder=rate-poisson"])
    assert_identical(weights(tmp_path / "fit" / "last.ckpt"), run(tiny_spec(tmp_path), epochs=2).parameters)


def test_a_missing_recipe_is_named_in_a_few_lines(config, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=absent.yaml"])
    said = capsys.readouterr().err
    assert "absent.yaml" in said
    assert "snn fit --help" in said
    assert said.count("\n") < 6


def test_the_saved_settings_arrive_with_the_first_checkpoint_and_are_never_replaced_when_read(tmp_path, config):
    out = tmp_path / "fit"
    main(["fit", config, "--trainer.fast_dev_run=true"])
    assert not out.exists()
    main(["fit", config])
    before, saved = contents(out), out / "config.yaml"
    for flags, message in (([config, "--trainer.monitor=typo"], "cannot select"), ([f"--config={saved}"], "inputs")):
        with pytest.raises(SystemExit, match=message):
            main(["fit", *flags, "--trainer.overwrite=true"])
    assert contents(out) == before
    saved.write_text(edited := saved.read_text().replace("epochs: 2", "epochs: 3"))
    main(["fit", f"--config={saved}", "--ckpt_path=last"])
    assert (saved.read_text(), read_checkpoint(out / "last.ckpt")["epoch"]) == (edited, 2)


def test_the_saved_settings_keep_their_nulls_and_repeat_the_run(tmp_path, config):
    for split in ("train", "validation"):
        features = snn.storage.read_arrays(tmp_path / f"{split}.npz")["features"]
        snn.write_snapshot(tmp_path / f"{split}.npz", features=features, classes=np.arange(len(features)) % 3)
    main(["fit", config, "--data.label_key=null", "--data.sample_targets={label: classes}"])
    saved = f"--config={tmp_path / 'fit' / 'config.yaml'}"
    main(["fit", saved, f"--trainer.out_dir={tmp_path / 'again'}"])
    assert_identical(weights(tmp_path / "again" / "last.ckpt"), weights(tmp_path / "fit" / "last.ckpt"))
    main(["fit", "--ckpt_path=last", saved, "--trainer.max_epochs=3"])  # The file holds no null to undo the first flag.
    assert read_checkpoint(tmp_path / "fit" / "last.ckpt")["epoch"] == 2


def test_the_flags_offer_the_backends_of_the_kernels():
    assert BACKENDS == snn.kernels.BACKENDS


def test_the_commands_score_the_average_that_selected_the_checkpoint(tmp_path, config):
    averaging = "--trainer.callbacks+=lightning.pytorch.callbacks.EMAWeightAveraging"
    for command in ("fit", "validate"):
        main([command, config, averaging, "--trainer.callbacks.decay=0.7", "--trainer.val_check_interval=2"])
    fitted, validated = (json.loads((tmp_path / "fit" / f"{x}.json").read_text()) for x in ("metrics", "validation"))
    assert validated["val_loss"] == fitted["best"]["val_loss"]
