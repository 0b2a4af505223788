import errno
import json
import os
import shlex
import shutil
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

import snn
from snn.cli import main
from snn.execution import flags, result
from snn.inputs.snapshot import ENCODERS
from tests.core.execution.support import checkpoint, noisy_bundle
from tests.core.inputs.support import bundle, event_arrays, saved, spikes, timestamped

X = spikes(20, 5)
NAMED = "--input-dataset-id toy --input-split test"
SNAPSHOT = f"--dataset-file rates.npz --dataset-encoder rate-poisson {NAMED} --t-ms 20 --input-rate 500"
POISSON = "--poisson-protocol fixed-rate --input-rate 400 --t-ms 20 --n-batch 3"
ROUTES = {
    "dense": "--input-file x.npy",
    "events": "--event-file events.npz",
    "prebinned": f"--dataset-file binned.npz --dataset-encoder prebinned-spikes {NAMED}",
    "timestamped": f"--dataset-file times.npz --dataset-encoder event-bin {NAMED} --t-ms 20",
    "rates": f"{SNAPSHOT} --input-shuffle --max-samples 4 --n-batch 3 --dataset-target-id y",
    "fixed": f"{POISSON} --intervention drop:h=0.3 --intervention add:h=50 --scale-projection x_h=1.5",
    "categorical": "--poisson-protocol categorical-rate --input-rates 100 500 --t-ms 20 --recording full",
    "mixed": "--bundle masked --event-file events.npz --input-file valid.npz",
    "weights": "--input-file x.npy --load-weights net.ckpt",
    "undriven": "--bundle undriven --t-ms 9 --recording h.voltage",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "mon répertoire"
    folder.mkdir()
    monkeypatch.chdir(folder)
    bundle().write("net")
    checkpoint("net.ckpt", bundle(), seed=5)
    np.save("x.npy", X)
    saved("events.npz", **event_arrays(X))
    saved("valid.npz", valid=np.ones((20, 5)))
    saved("binned.npz", features=X, labels=np.arange(5))
    saved("times.npz", **timestamped(X))
    saved("rates.npz", features=X.mean(0), labels=np.arange(5))
    return folder


def sim(arguments, out="run", network="--bundle net"):
    main(shlex.split(f"sim {network} --backend reference --device cpu --out-dir {out} {arguments}"))
    return json.loads(Path(out, "metrics.json").read_text(encoding="utf-8"))


def refusal(action, *arguments):
    with pytest.raises(SystemExit) as stop:
        action(*arguments)
    assert stop.value.code not in (0, None)
    return str(stop.value.code)


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_replays_identically_even_after_a_move(project, monkeypatch, capsys, route):
    bundle(mask=True).write("masked")
    noisy_bundle(1, driven=False).write("undriven")
    sim(f"{ROUTES[route]} --seed 3")
    assert contents().keys() == {"outputs.npz", "recording.npz", "metrics.json", ".snnfuse.json"}
    monkeypatch.chdir(project.parent)
    main(["replay", str(project.rename("moved") / "run")])
    assert "identical" in capsys.readouterr().out


def test_files_of_the_same_spikes_give_the_same_outputs_as_python():
    expected = snn.simulate(snn.ExecutionSpec(bundle="net", inputs={"x": X}, backend="reference", device="cpu"))
    for route in ("dense", "events", "prebinned", "timestamped"):
        sim(ROUTES[route], route)
        np.testing.assert_array_equal(np.load(f"{route}/outputs.npz")["out"], expected.outputs["out"])
        np.testing.assert_array_equal(np.load(f"{route}/recording.npz")["hidden"], expected.recordings["hidden"])


@pytest.mark.parametrize(("flag", "shuffle"), [("", None), ("--input-shuffle", True), ("--no-input-shuffle", False)])
def test_dataset_metadata_reaches_the_protocol(flag, shuffle):
    dataset = sim(f"--input-file x.npy {NAMED} {flag}")["execution_protocol"]["dataset"]
    assert dataset == dict(identity="toy", split="test", sample_cap=5, batch_size=5, shuffle=shuffle)


def test_the_dataset_flags_select_and_encode():
    protocol = sim(f"{ROUTES['rates']} --seed 3")["execution_protocol"]
    assert protocol["seeds"] == {"execution": 3, "dataset_order": 3, "encoder": 3}
    assert protocol["dataset"] == dict(identity="toy", split="test", sample_cap=4, batch_size=3, shuffle=True)
    assert (protocol["dataset_binding"]["encoder"]["max_rate_hz"], protocol["timing"]["steps"]) == (500, 20)
    assert [kind.replace("-", "_") for kind in flags.ENCODERS] == list(ENCODERS)


def test_a_flag_without_effect_is_reported(capsys):
    sim("--input-file x.npy --max-samples 2")
    assert "--max-samples has no effect" in capsys.readouterr().err


def test_a_checkpoint_alone_is_enough():
    sim("--input-file x.npy --load-weights net.ckpt", network="")
    sim("--input-file x.npy --seed 5", "seeded")
    assert contents()["outputs.npz"] == contents("seeded")["outputs.npz"]
    assert snn.replay("run").identical


def test_a_saved_state_continues_the_run():
    sim(f"{POISSON} --t-ms 40", "whole")
    sim(f"{POISSON} --save-runtime-state first/state.npz", "first")
    sim(f"{POISSON} --load-runtime-state first/state.npz", "second")
    whole, *parts = (np.load(f"{run}/recording.npz")["hidden"] for run in ("whole", "first", "second"))
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert snn.replay("second").identical
    assert "exists" in refusal(sim, f"{POISSON} --save-runtime-state first/state.npz")


def test_a_run_is_overwritten_only_when_asked_and_other_files_stay():
    sim(POISSON)
    Path("run/notes.txt").write_text("mine")
    before = contents()
    assert "--overwrite" in refusal(sim, f"{POISSON} --seed 1")
    assert contents() == before
    sim(f"{POISSON} --seed 1 --overwrite")
    assert contents()["outputs.npz"] != before["outputs.npz"] and contents()["notes.txt"] == b"mine"


@pytest.mark.parametrize("route", ["rates", "fixed", "undriven"])
def test_spike_times_are_stored_and_replayed(capsys, route):
    noisy_bundle(100, driven=False).write("undriven")
    record = sim(f"{ROUTES[route]} --spike-times h")
    times = snn.load_spike_times("run")["h"]
    assert times.batch == {"rates": 4, "fixed": 3, "undriven": 1}[route] and len(times.steps)
    assert times.rates_hz().mean() == pytest.approx(record["rates_hz"]["h"])
    main(["replay", "run"])
    assert "spike times are identical" in capsys.readouterr().out


def test_replay_says_when_spike_times_first_differ(capsys):
    record = sim(f"{POISSON} --spike-times h")
    first_ms = snn.load_spike_times("run")["h"].times_ms[0]
    record["simulation"]["interventions"] = [{"kind": "drop_spikes", "population_id": "h", "probability": 1}]
    Path("run/metrics.json").write_text(json.dumps(record))
    refusal(main, ["replay", "run"])
    assert f"spike_times.npz: 'h' differs from {first_ms:g} ms on, and has 0 spikes" in capsys.readouterr().out
    saved("run/spike_times.npz", mine=np.zeros(1))
    assert "spike_times.npz was altered" in refusal(main, ["replay", "run"])


def test_overwriting_clears_earlier_spike_times_and_keeps_a_users_own():
    sim(f"{POISSON} --spike-times h")
    assert "spike_times" not in sim(f"{POISSON} --overwrite")["simulation"] and "spike_times.npz" not in contents()
    Path("run/spike_times.npz").write_text("mine")
    sim(f"{POISSON} --overwrite")
    assert "spike_times.npz is not a result of snnfuse" in refusal(sim, f"{POISSON} --spike-times h --overwrite")
    assert contents()["spike_times.npz"] == b"mine" and snn.replay("run").identical


def test_a_failed_write_leaves_the_earlier_run_whole(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    sim(POISSON)
    before = contents()
    monkeypatch.setattr(result, "write_json", full)
    assert "No space" in refusal(sim, f"{POISSON} --seed 1 --overwrite")
    assert contents() == before


@pytest.mark.parametrize(
    "flags",
    [
        "--input-file run/../run/recording.npz",
        f"{POISSON} --load-runtime-state run/state.npz --save-runtime-state run/state.npz",
        "--input-file x.npy --save-runtime-state x.npy",
        f"{POISSON} --save-runtime-state net/graph.json",
    ],
)
def test_an_input_is_never_replaced(flags):
    sim(f"{POISSON} --save-runtime-state run/state.npz")
    before = contents(), Path("x.npy").read_bytes(), Path("net/graph.json").read_bytes()
    assert "one of the inputs" in refusal(sim, f"{flags} --overwrite")
    assert (contents(), Path("x.npy").read_bytes(), Path("net/graph.json").read_bytes()) == before


def test_a_result_is_not_written_over_its_own_input():
    Path("run").mkdir()
    np.savez("run/recording.npz", x=X)
    bindings = snn.load_dense_array_bindings("run/recording.npz", bundle().graph)
    outcome = snn.simulate(snn.ExecutionSpec(bundle="net", input_bindings=bindings, backend="reference"))
    with pytest.raises(snn.SnnError, match="one of the inputs"):
        outcome.write("run", overwrite=True)


@pytest.mark.parametrize("state", ["run/state.npz", "state.npz"])
def test_the_state_and_the_results_are_replaced_together_or_not_at_all(monkeypatch, state):
    def full(*_):
        raise OSError(errno.ENOSPC, "")

    sim(f"{POISSON} --save-runtime-state {state}")
    before = contents(), Path(state).read_bytes()
    for module, name in (snn, "save_runtime_state"), (result, "write_json"):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, full)
            assert "No space left" in refusal(sim, f"{POISSON} --seed 1 --save-runtime-state {state} --overwrite")
        assert (contents(), Path(state).read_bytes()) == before
    sim(f"{POISSON} --seed 1 --save-runtime-state {state} --overwrite")
    assert Path(state).read_bytes() != before[1]
    assert "a file of its own" in refusal(sim, f"{POISSON} --save-runtime-state run/outputs.npz --overwrite")


def test_a_folder_without_a_record_is_overwritten_only_if_its_files_are_a_simulations():
    stored = Path(__file__).parents[2] / "stored" / "v1" / "run"
    for name in "run", "edited":
        shutil.copytree(stored, name)
    sim(f"{POISSON} --overwrite")
    assert snn.replay("run").identical
    np.savez("edited/outputs.npz", mine=1)
    assert "outputs.npz is not a result of snnfuse" in refusal(sim, f"{POISSON} --overwrite", "edited")


REFUSALS = {
    "": "need --input-file, --event-file",
    "--input-file absent.npy": "absent.npy: expected a file",
    "--input-file binned.npz": "expected arrays named for",
    "--event-file x.npy": "not an NPZ",
    "--input-file x.npy --event-file events.npz": "duplicate ['x']",
    f"--input-file x.npy {POISSON}": "nothing to feed",
    f"{SNAPSHOT} --input-file x.npy": "cannot be combined with --input-file",
    f"{SNAPSHOT} {POISSON}": "cannot be combined with --poisson-protocol",
    f"{SNAPSHOT} --max-samples 6": "sample_cap",
    "--dataset-file rates.npz": "--dataset-encoder, --input-dataset-id, --input-split",
    "--poisson-protocol categorical-rate": "needs --input-rates",
    f"{POISSON} --t-ms 0.5": "--t-ms must be a positive, whole number",
    f"{POISSON} --intervention drop:h=2": "from 0 to 1",
    f"{POISSON} --scale-projection z=2": "'z'",
    f"{POISSON} --spike-times h z": "spike_times: expected one of the spiking populations ['h'], got 'z'",
    f"{POISSON} --load-weights x.npy": "not a checkpoint",
    f"{POISSON} --bundle x.npy": "not a bundle",
    f"{POISSON} --import no_such_neurons": "No module named 'no_such_neurons'",
}


@pytest.mark.parametrize("arguments", REFUSALS)
def test_a_refusal_is_one_message_and_leaves_nothing(arguments, monkeypatch):
    monkeypatch.syspath_prepend(".")
    assert REFUSALS[arguments] in refusal(sim, arguments)
    assert not Path("run").exists()


@pytest.mark.parametrize("text", ["zap:h=1", "drop:h", "drop:h=half"])
def test_a_malformed_intervention_is_a_usage_error(capsys, text):
    refusal(sim, f"{POISSON} --intervention {text}")
    assert "--intervention: expected" in capsys.readouterr().err


CHANGES = {
    "input 'x' was altered": lambda: np.save("x.npy", ~X),
    "input 'x' is missing": lambda: Path("x.npy").unlink(),
    "bundle was altered": lambda: bundle(dt=0.5).write("net"),
    "bundle is missing": lambda: shutil.rmtree("net"),
    "checkpoint was altered": lambda: checkpoint("net.ckpt", bundle(), seed=6),
    "outputs.npz was altered": lambda: saved("run/outputs.npz", out=np.zeros((5, 3))),
    "not the record of a simulation": lambda: Path("run/metrics.json").write_text("{}"),
    "altered or incomplete": lambda: Path("run/metrics.json").write_text('{"format": 1, "simulation": {}}'),
    "format 2": lambda: Path("run/metrics.json").write_text('{"format": 2, "simulation": {}}'),
}


@pytest.mark.parametrize("message", CHANGES)
def test_replay_names_what_changed(message):
    sim(ROUTES["weights"])
    CHANGES[message]()
    assert message in refusal(main, ["replay", "run"])


def test_replay_reports_results_that_differ(capsys):
    record = sim(ROUTES["categorical"])
    record["execution_protocol"]["inputs"][0]["seed"] += 1
    Path("run/metrics.json").write_text(json.dumps(record))
    refusal(main, ["replay", "run"])
    report = capsys.readouterr().out
    assert "outputs.npz: 'out' differs" in report and "'inputs' resolves differently" in report


def test_a_result_from_python_replays():
    network = bundle()
    fields = dict(bundle=network, backend="reference")
    files = snn.load_dense_array_bindings("x.npy", network.graph)
    assert snn.replay(snn.simulate(snn.ExecutionSpec(**fields, input_bindings=files)).write("filed")).identical
    assert snn.replay(snn.simulate(snn.ExecutionSpec(**fields, inputs={"x": X})).write("unfiled")).identical


def test_inspect_prints_the_report_of_a_bundle_or_checkpoint_and_checks_it(capsys):
    for path in ("net", "net.ckpt"):
        main(["inspect", path])
        assert capsys.readouterr().out.strip() == bundle().report().strip()
    graph = Path("net/graph.json")
    graph.write_text(graph.read_text().replace("small", "large"))
    assert "graph.json is altered" in refusal(main, ["inspect", "net"])


@pytest.mark.parametrize("command", ["sim", "replay", "inspect"])
def test_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example:\n  snn {command} " in capsys.readouterr().out


def test_a_run_folder_or_a_checkpoint_in_the_wrong_place_is_pointed_out():
    Path("trained").mkdir()
    shutil.copy("net.ckpt", "trained/best.ckpt")
    assert "best.ckpt" in refusal(sim, "--input-file x.npy", "run", "--load-weights trained")
    assert "--load-weights" in refusal(sim, "--input-file x.npy", "run", "--bundle net.ckpt")


def test_a_command_stops_quietly_when_its_reader_has_gone(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        assert refusal(main, ["inspect", "net"]) == "141"
    assert not capsys.readouterr().err


def test_a_command_leaves_the_format_of_warnings_as_it_was():
    before = warnings.formatwarning
    main(["inspect", "net"])
    refusal(main, ["inspect", "absent"])
    assert warnings.formatwarning is before
