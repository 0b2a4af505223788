"""Plastic weights through `simulate`, run folders and the commands."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import snn
from snn.cli import main
from tests.core.execution.support import noisy_bundle, plastic_bundle

POISSON = "--poisson-protocol fixed-rate --input-rate 300 --t-ms 20 --n-batch 1"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plastic_bundle().write("net")


def spec(steps=20, batch=2, **fields):
    drive = snn.PoissonInputBinding("x", steps, batch, (300,), seed=0)
    usual = {"bundle": "net", "poisson_bindings": [drive], "weights_every": 5 * snn.ms, "backend": "reference"}
    return snn.ExecutionSpec(**{**usual, "device": "cpu", **fields})


def sim(arguments, out="run", network="--bundle net"):
    main(shlex.split(f"sim {network} --backend reference --device cpu --out-dir {out} {POISSON} {arguments}"))


def test_each_backend_samples_the_weights_that_shorter_runs_end_with(backend, device):
    samples = snn.simulate(spec(10, backend=backend, device=device)).weights["k.weight"]
    assert samples.times_ms.tolist() == [5, 10] and samples.unit == "mV"
    ends = [snn.simulate(spec(steps, weights_every=None)).final_state["k.weight"] for steps in (5, 10)]
    torch.testing.assert_close(samples.values.cpu(), torch.stack(ends))
    assert not torch.equal(*ends)


def test_a_snapshot_in_batches_gives_the_weights_of_one_batch():
    np.savez("data.npz", features=np.random.default_rng(0).random((20, 5, 4)) < 0.3, labels=np.arange(5))
    data = snn.DatasetSnapshotBinding("data.npz", "x", "toy", "test", snn.DatasetEncoder("prebinned_spikes"))
    request = spec(poisson_bindings=[], dataset_binding=data)
    whole, parts = (snn.simulate(replace(request, options={"batch_size": size})) for size in (5, 2))
    assert parts.weights["k.weight"].values.shape == (4, 5, 4, 3)
    torch.testing.assert_close(parts.weights["k.weight"].values, whole.weights["k.weight"].values)
    torch.testing.assert_close(parts.learned_model(4).parameter("k.weight"), whole.final_state["k.weight"][4])
    frozen = snn.simulate(replace(request, options={"batch_size": 2}, interventions=[snn.FreezeWeights("k")]))
    assert (frozen.weights["k.weight"].values == frozen.parameters["k.weight"]).all()
    assert snn.replay(frozen.write("frozen")).identical


def test_the_limit_counts_all_the_samples_before_any_runs(monkeypatch):
    np.savez("data.npz", features=np.zeros((200, 50, 4), bool), labels=np.arange(50))
    data = snn.DatasetSnapshotBinding("data.npz", "x", "toy", "test", snn.DatasetEncoder("prebinned_spikes"))
    monkeypatch.setenv("SNN_MAX_GIB", str(200_000 / 2**30))
    with pytest.raises(snn.SnnError, match="200 samples of the plastic weights"):
        snn.simulate(spec(poisson_bindings=[], dataset_binding=data, weights_every=snn.ms, options={"batch_size": 1}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights_every": 5}, "a time with its unit"),
        ({"weights_every": 1 * snn.s}, "a run of 20 ms ends before the weights are first sampled"),
        ({"bundle": noisy_bundle(0)}, "has no plastic projection"),
        ({"interventions": [snn.FreezeWeights("h")]}, r"one of the plastic projections \['k'\]"),
    ],
)
def test_bad_requests_are_named(fields, message):
    with pytest.raises(snn.SnnError, match=message):
        snn.simulate(spec(**fields))


def test_a_continued_run_is_stored_whole_inspected_and_replayed(capsys):
    result = snn.simulate(spec(weights_every=0.008 * snn.s), runtime_state=snn.simulate(spec()).runtime_state)
    result.write("run")
    found, expected = snn.load_weight_samples("run")["k.weight"], result.weights["k.weight"]
    assert found.times_ms.tolist() == [24, 32, 40] and found.unit == "mV"
    assert torch.equal(found.values, expected.values)
    assert torch.equal(found.connected, result.parameters["k.weight"] > 0) and not found.connected.all()
    main(["inspect", "run"])
    main(["replay", "run"])
    printed = capsys.readouterr().out
    assert "k.weight.values (3, 2, 4, 3)" in printed and "recordings and weights are identical" in printed

    expected.values[1, 0, 0, 0] += 1
    result.write("run", overwrite=True)
    assert snn.replay("run").differences == ("weights.npz: 'k.weight' differs in 1 of 72 values, by up to 1",)
    snn.simulate(spec(weights_every=None)).write("run", overwrite=True)
    with pytest.raises(snn.SnnError, match="kept no weights"):
        snn.load_weight_samples("run")
    assert not Path("run/weights.npz").exists()


@pytest.mark.parametrize("key", ["times_ms", "values", "unit", "connected"])
def test_a_damaged_file_is_named(key):
    file = snn.simulate(spec()).write("run") / "weights.npz"
    np.savez(file, **{**np.load(file), f"k.weight.{key}": np.zeros((2, 2))})
    with pytest.raises(snn.SnnError, match="altered after the run"):
        snn.load_weight_samples("run")
    with pytest.raises(snn.SnnError, match=f"as 'k.weight.{key}'"):
        snn.load_weight_samples(file)


@pytest.mark.parametrize("file", ["learned.ckpt", "run/learned.ckpt"])
def test_a_later_run_starts_from_the_weights_that_one_saved(file, capsys):
    for _ in range(2):
        sim(f"--weights-every-ms 10 --save-weights {file} --save-runtime-state run/state.npz --overwrite")
    learned = snn.load_weight_samples("run")["k.weight"].values[-1]
    sim("--freeze-weights k --weights-every-ms 10", "later", f"--load-weights {file}")
    assert (snn.load_weight_samples("later")["k.weight"].values == learned).all()
    assert not torch.equal(learned[0], snn.Model(plastic_bundle()).parameter("k.weight"))
    assert snn.replay("later").identical and "not kept" not in capsys.readouterr().err
    sim("", "forgetful")
    assert "the plastic weights were not kept" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--save-weights w.ckpt --n-batch 2", "each of the run's 2 samples would learn its own weights"),
        ("--save-weights w.ckpt --bundle static", "has no plastic projection"),
        ("--save-weights w.ckpt --save-runtime-state w.ckpt", "needs a file of its own"),
        ("--save-weights run/weights.npz", "needs a file of its own"),
        ("--save-weights start.ckpt", "--overwrite"),
        ("--save-weights start.ckpt --load-weights start.ckpt --overwrite", "input"),
        ("--weights-every-ms 0", "at least one step"),
    ],
)
def test_a_refused_command_writes_nothing(arguments, message):
    noisy_bundle(0).write("static")
    before = snn.Model(plastic_bundle()).save("start.ckpt").read_bytes()
    with pytest.raises(SystemExit, match=message):
        sim(arguments)
    assert {path.name for path in Path().iterdir()} == {"net", "static", "start.ckpt"}
    assert Path("start.ckpt").read_bytes() == before


def test_a_learned_model_leaves_the_result_as_it_was():
    result = snn.simulate(spec())
    start, model = result.parameters["k.weight"], result.learned_model(1)
    assert torch.equal(snn.load(model.save("w.ckpt")).parameter("k.weight"), result.final_state["k.weight"][1])
    assert torch.equal(result.parameters["k.weight"], start)
    with pytest.raises(snn.SnnError, match="choose one, as sample=0"):
        result.learned_model()


@pytest.mark.parametrize("wiring", [{"p": 1e-9}, {"connectivity": snn.FixedProbability(1e-9)}])
def test_a_plastic_projection_may_have_no_connections(wiring, backend, device):
    result = snn.simulate(spec(10, bundle=plastic_bundle(**wiring), backend=backend, device=device))
    assert not result.weights["k.weight"].values.any() and len(result.weights["k.weight"].values) == 2
    result.learned_model(0).save("w.ckpt")
    assert snn.replay(result.write("run")).identical
    left, right = Figure().subplots(1, 2)
    assert not snn.plot.weight_course(result.weights["k.weight"], ax=left).lines
    assert not snn.plot.weight_histogram(result.weights["k.weight"], ax=right).patches[0].get_data().values.any()
