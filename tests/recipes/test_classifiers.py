import json
import math
import sys
from importlib import import_module

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.kernels import choose_backend
from snn.recipes import runner
from snn.storage import read_checkpoint
from snn.training import CrossEntropy, TrainSpec, train
from snn.training.convert import read_digits, read_word, write_splits
from tests.training.published import nmnist_bytes, write_heidelberg, write_spoken_digits


def run_script(name, sources, out_dir, epochs, *flags):
    options = [f"--out-dir={out_dir}", f"--epochs={epochs}", "--device=cpu", *flags]
    runner.main(name, import_module(f"snn.recipes.{name}").network, [*map(str, sources), *options])
    metrics = json.loads((out_dir / "seed-0" / "metrics.json").read_text())
    assert metrics["warnings"] == []
    return metrics


def test_the_demo_learns_and_draws_without_jsonargparse(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    main(["demo", f"--out-dir={tmp_path}", "--epochs=4"])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["backend"] == ("triton" if torch.cuda.is_available() else "cpu")
    assert metrics["test_accuracy"] > 0.8
    assert np.trace(metrics["confusion_matrix"]) == round(metrics["test_accuracy"] * 359)
    assert f"test accuracy: {metrics['test_accuracy']:.2%}" in capsys.readouterr().out
    assert read_checkpoint(tmp_path / "best.ckpt")["epoch"] == metrics["best"]["epoch"]
    for name in ("raster.png", "learning_curves.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_a_packaged_yaml_runs_from_any_folder(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.chdir(tmp_path)
    main(["fit", "--config", "recipes/digits.yaml", "--trainer.max_epochs=1", "--model.arguments.n_i=8"])
    weights = read_checkpoint(tmp_path / "runs" / "digits" / "last.ckpt")["snnfuse"]["weights"]
    assert weights["cell_I_to_E.weight"].shape[0] == 8
    with pytest.raises(SystemExit, match=r"snn data .* --out-dir data/shd"):
        main(["fit", "--config=recipes/shd.yaml"])


def test_the_shd_recipe_learns_a_generated_file_in_the_published_layout(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 4)):
        labels = np.arange(count) % 2
        seconds = [np.sort(rng.uniform(0, 0.8, 7000 + i)) for i in range(count)]
        units = [rng.integers(400, size=len(row)) + 300 * label for row, label in zip(seconds, labels, strict=True)]
        write_heidelberg(tmp_path / f"shd_{split}.h5", seconds, units, labels)
    metrics = run_script("shd", [tmp_path], tmp_path / "out", epochs=8)
    assert metrics["last"]["train_loss"] < math.log(20) / 2


def test_the_shd_recipe_has_the_published_layers_and_loss():
    shd = import_module("snn.recipes.shd")
    model = snn.Model(shd.network())
    delays = [model.parameter(f"drive{layer}.delay") for layer in range(3)]
    assert [delay.shape for delay in delays] == [(140, 256), (256, 256), (256, 20)]
    assert all(240 < delay.max() <= 250 for delay in delays)
    # Three steps vote 3/4 for the right class and 1/4 for the other, so the sums differ by 1.5.
    output = torch.tensor([3.0, 1.0]).log().expand(3, 1, 2)
    loss = shd.SummedSoftmax(prediction="logits", target="label").loss(output, torch.tensor([0]), None)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1.5)))


def test_the_spoken_digits_recipe_tells_a_new_speakers_rising_tones_from_falling_ones(tmp_path):
    words = write_spoken_digits(tmp_path / "words")
    metrics = run_script("spoken_digits", [words], tmp_path / "out", 20, "--test-speaker=ann")
    assert np.diag(metrics["confusion_matrix"])[:2].tolist() == [10, 10]
    model = snn.load(tmp_path / "out" / "seed-0" / "best.ckpt")
    for digit in (0, 1):
        sound = torch.from_numpy(read_word(words / f"{digit}_ann_0.wav"))[:, None]
        assert model({"sound": sound, "valid": torch.ones(len(sound), 1)}).outputs["logits"].argmax() == digit


@pytest.mark.parametrize("learn", [True, False])
def test_the_spoken_digits_recipe_moves_its_delays_unless_they_are_fixed(tmp_path, monkeypatch, learn):
    monkeypatch.chdir(tmp_path)
    main(["data", "spoken_digits", str(write_spoken_digits(tmp_path / "words")), "--out-dir=data/spoken_digits"])
    flags = ["--trainer.max_epochs=1", f"--model.arguments.learn_delays={str(learn).lower()}"]
    main(["fit", "--config=recipes/spoken_digits.yaml", *flags])
    trained = snn.load("runs/spoken_digits/last.ckpt")
    start = snn.Model(trained.bundle, seed=0)
    for name, moves in (("drive1.weight", True), ("drive1.delay", learn), ("drive2.delay", learn)):
        assert trained.parameter(name).equal(start.parameter(name)) != moves


def test_the_spoken_digits_recipe_learns_real_speech_in_two_epochs(real_data, tmp_path):
    metrics = run_script("spoken_digits", [real_data / "spoken_digits.zip"], tmp_path, epochs=2)
    assert np.sum(metrics["confusion_matrix"], axis=1).tolist() == [30] * 10
    assert metrics["best"]["val_accuracy"] > 0.8


@pytest.mark.parametrize(("recipe", "rows"), [("nmnist", (0, 34)), ("nmnist_conv", (14, 20))])
def test_an_nmnist_recipe_learns_generated_recordings(recipe, rows, tmp_path):
    """Events fall on the left or on the right. A kernel needs them as close together as a digit's strokes have them."""
    rng = np.random.default_rng(0)
    for index in range(24):
        folder = tmp_path / ("Train" if index < 20 else "Test") / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        left = 17 * (index % 2)
        events = rng.integers([left, rows[0], 0, 0], [left + 17, rows[1], 2, 300_000], (4000, 4))
        (folder / f"{index}.bin").write_bytes(nmnist_bytes(*events.tolist()))
    assert run_script(recipe, [tmp_path], tmp_path / "out", epochs=6)["test_accuracy"] == 1


def test_the_mnist_recipe_learns_real_digits_in_two_epochs(real_data, tmp_path):
    assert run_script("mnist", [real_data / "mnist_5k.csv.gz"], tmp_path, epochs=2)["test_accuracy"] > 0.8


@pytest.mark.parametrize(("neuron", "synapse"), [(snn.LIF, snn.ExponentialCurrent), (snn.COBA_LIF, snn.AMPA)])
def test_a_first_recurrent_network_with_every_default_fires_and_learns(tmp_path, neuron, synapse):
    net = snn.Network("first", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 64), signal_type="spikes")
    h = net.population("h", size=64, neuron=neuron())
    net.connect(x, h.excitatory, name="x_h", synapse=synapse())
    net.connect(h.spikes, h.excitatory, name="h_h", synapse=synapse())
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=10, name="out"))
    bundle = snn.compile(net, training=TrainSpec([CrossEntropy(prediction="y", target="label")], epochs=3))
    main(["data", "digits", f"--out-dir={tmp_path}"])
    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=200, max_rate_hz=100)
    binding = snn.DatasetSnapshotBinding(tmp_path / "train.npz", "x", "digits", "train", encoder)
    result = train(snn.ExecutionSpec(bundle=bundle, dataset_binding=binding), progress=False)
    assert result.metrics["warnings"] == []
    assert result.history[-1]["train_accuracy"] > 0.6
    assert max(gradient.norm() for gradient in result.gradients.values()) < 100


@pytest.mark.parametrize("flags", ["--backend=triton --device=cpu", "--epochs=0", "--device=abacus"])
def test_a_refused_demo_leaves_nothing(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    choose_backend.cache_clear()
    with pytest.raises(SystemExit, match="error"):
        main(["demo", f"--out-dir={tmp_path / 'demo'}", *flags.split()])
    assert not list(tmp_path.iterdir())


def test_a_recipe_keeps_its_earlier_data_if_the_new_data_is_refused(tmp_path):
    write_splits(read_digits(), tmp_path / "out" / "data")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.npz")}
    write_heidelberg(tmp_path / "shd_train.h5", [np.array([0.1])] * 40, [np.array([1])] * 40, np.full(40, 99))
    network = import_module("snn.recipes.shd").network
    with pytest.raises(SystemExit, match="99"):
        runner.main("shd", network, [str(tmp_path / "shd_train.h5"), f"--out-dir={tmp_path / 'out'}", "--overwrite"])
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.npz")} == before
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["data"]


def test_a_demo_that_would_replace_a_users_file_is_refused_before_it_writes_data(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(SystemExit, match=r"metrics\.csv is not a result"):
        main(["demo", f"--out-dir={tmp_path}", "--overwrite"])
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]
