"""A run folder explains itself, and holds what a replay needs."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.invocation import COMMAND_LINE
from snn.storage import PROVENANCE_FILE, OutputFolder, file_digest, provenance, write_arrays, write_json
from tests.core.execution.support import checkpoint, noisy_bundle

STORED = Path(__file__).parents[2] / "stored"
SMALL = {"backend": "reference", "device": "cpu"}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request_in_memory():
    """Spikes, a current, a mask and events with several axes, none of which any file holds."""
    net = snn.Network("given", dt=1 * snn.ms)
    h = net.population("h", size=4, neuron=snn.CUBA_LIF(noise_mv=1))
    for name, cells, kind in [("x", (3,), "spikes"), ("drive", (3,), "continuous"), ("frames", (2, 3), "spikes")]:
        source = net.input(name, shape=("time", "batch", *cells), signal_type=kind)
        net.connect(source, h.excitatory, name=f"{name}_h", synapse=snn.Delta(), delay=2 * snn.ms)
    net.input("valid", shape=("time", "batch"), signal_type="mask")
    net.expose(h.voltage)
    torch.manual_seed(0)
    arrays = {"x": torch.rand(9, 2, 3) < 0.5, "drive": torch.rand(9, 2, 3), "valid": torch.ones(9, 2, dtype=torch.bool)}
    dense = [snn.DenseArrayBinding(name, x, {"path": "notes of my own"}) for name, x in arrays.items()]
    events = snn.EventStreamBinding("frames", *(torch.rand(9, 2, 6) < 0.3).nonzero().T, 9, 2)
    return snn.ExecutionSpec(bundle=snn.compile(net), input_bindings=dense, event_bindings=[events], **SMALL)


def inspected(capsys, folder):
    capsys.readouterr()
    main(["inspect", str(folder)])
    return " ".join(capsys.readouterr().out.split())


def test_a_run_from_memory_replays_though_its_tensors_changed_and_its_folder_moved():
    spec = request_in_memory()
    state = snn.simulate(spec).runtime_state
    result = snn.simulate(spec, runtime_state=state)
    for tensor in (*(x.value for x in spec.input_bindings), spec.event_bindings[0].steps, *state.values()):
        tensor.zero_()
    result.write("run").rename("moved")
    rerun = snn.replay("moved")
    assert rerun.identical and rerun.result.runtime_state.completed_steps == 18
    assert rerun.result.metrics["rates_hz"] == result.metrics["rates_hz"]


@pytest.mark.parametrize("name", ["given_inputs.npz", "given_events.npz", "given_state.npz"])
def test_a_stored_input_that_changed_or_went_is_named(name):
    spec = request_in_memory()
    snn.simulate(spec, runtime_state=snn.simulate(spec).runtime_state).write("run")
    write_arrays(f"run/{name}", {"x": np.zeros(3)})
    with pytest.raises(snn.SnnError, match=f"altered after the run.*{name}"):
        snn.replay("run")
    with pytest.raises(SystemExit, match=f"altered after the run: {name}"):
        main(["inspect", "run"])
    Path("run", name).unlink()
    with pytest.raises(snn.SnnError, match=f"missing.*{name}"):
        snn.replay("run")
    record = json.loads(Path("run/metrics.json").read_text())
    del record["files"][name]  # as release 0.1 wrote it
    write_json("run/metrics.json", record)
    with pytest.raises(snn.SnnError, match="given in memory"):
        snn.replay("run")


def test_overwriting_clears_what_an_earlier_run_was_given_unless_the_new_run_reads_it():
    spec = request_in_memory()
    snn.simulate(spec, runtime_state=snn.simulate(spec).runtime_state).write("run")
    with pytest.raises(snn.SnnError, match="one of the inputs"):
        snn.simulate(spec, runtime_state="run/given_state.npz").write("run", overwrite=True)
    snn.simulate(replace(spec, seed=1)).write("run", overwrite=True)
    assert not Path("run/given_state.npz").exists() and snn.replay("run").identical


def test_a_simulation_records_its_provenance_and_inspect_shows_it(capsys, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "not for the record")
    shutil.copytree(STORED / "v1/bundle", "my net")
    np.save("x.npy", np.ones((5, 2, 6)))
    before = datetime.now(UTC).replace(microsecond=0)
    flags = "--input-file x.npy --seed 7 --intervention drop:h=0.5 --backend reference --out-dir run"
    main(["sim", "--bundle", "my net", *flags.split()])
    text = Path("run/metrics.json").read_text()
    record = json.loads(text)["provenance"]
    assert before <= datetime.fromisoformat(record["date"]) <= datetime.now(UTC)
    assert record["command"] == f"snn sim --bundle 'my net' {flags}" and COMMAND_LINE.get() is None
    assert record["seeds"] == {"execution": 7, "intervention 0": 7} and record["dt_ms"] == 1
    assert record["data"] == {"input x": {"file": "x.npy", "digest": file_digest("x.npy")}}
    assert record["versions"]["torch"] == torch.__version__ and "not for the record" not in text
    report = inspected(capsys, "run")
    for fact in ("a simulation", record["date"], record["command"], "execution 7", "step 1 ms", file_digest("x.npy")):
        assert fact in report
    assert snn.replay("run").identical


@pytest.mark.parametrize(
    "words",
    [
        ["--trainer.logger.init_args.api_key", "hunter2"],
        ["--trainer.logger.init_args.password=hunter2"],
        ["--trainer.logger", '{"init_args": {"api_key": "hunter2"}}'],
        ["--trainer.logger.headers", '{"Authorization": "Bearer hunter2"}'],
        ["--trainer.logger.tracking_uri=https://me:hunter2@example.org/runs"],
        ["https://example.org/runs?signature=hunter2"],
    ],
)
def test_a_credential_on_the_command_line_is_not_recorded(words):
    outer = COMMAND_LINE.set(("snn", "fit", *words, "--dataset-label-key", "digit"))
    command = provenance()["command"]
    COMMAND_LINE.reset(outer)
    assert "hunter2" not in command and command.endswith("--dataset-label-key digit")


def test_of_a_users_program_only_the_name_is_recorded(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/home/me/sweep.py", "hunter2"])
    assert provenance()["command"] == "python sweep.py"


def test_an_arrays_digest_follows_its_values_and_shape_but_not_its_layout():
    x = np.arange(6.0).reshape(2, 3)
    data = provenance(data={"x": x, "same": np.asfortranarray(x), "reshaped": x.reshape(3, 2), "other": x + 1})["data"]
    assert data["x"] == data["same"] and len({source["digest"] for source in data.values()}) == 3


@pytest.mark.parametrize(
    "folder, facts",
    [
        ("v1/run", ["a simulation", "snnfuse 0.1.0", "step 1 ms", "snapshot.npz sha256:0dd222e5", "digest matches"]),
        ("runs-0.1/averaged", ["a training run", "updates 6", "val_accuracy 1", "train.npz sha256:"]),
        ("runs-0.1/stopped", ["a training run", "train.npz sha256:", "last.ckpt"]),
        ("runs-0.1", ["converted data", "validation.npz", "labels (10,)"]),
    ],
)
def test_inspect_takes_the_folders_of_release_0_1(capsys, folder, facts):
    report = inspected(capsys, STORED / folder)
    assert [fact for fact in [*facts, "date not recorded"] if fact not in report] == []


def test_inspect_checks_any_folder_with_a_record_and_keeps_its_text_as_text(capsys):
    with OutputFolder("run", [PROVENANCE_FILE, "latents.npz"]) as folder, folder.writing() as draft:
        write_json(draft / PROVENANCE_FILE, {"provenance": provenance(seeds={"two\nlines\x1b": 3}, dt_ms=20.0)})
        write_arrays(draft / "latents.npz", {"latents": np.zeros((2, 5, 3))})
    Path("run/mine.npz").write_text("my own")
    report = inspected(capsys, "run")
    assert "latents of a recording" in report and r"two\nlines\x1b 3" in report and "latents (2, 5, 3)" in report
    Path("run/latents.npz").unlink()
    with pytest.raises(SystemExit, match=r"missing.*latents.npz"):
        main(["inspect", "run"])


@pytest.mark.parametrize("text", ["{", "[]", "3", '{"simulation": {}}', '{"provenance": 1}'])
def test_inspect_names_a_damaged_record(text):
    shutil.copytree(STORED / "v1/run", "run")
    Path("run/metrics.json").write_text(text)
    with pytest.raises(SystemExit, match="altered"):
        main(["inspect", "run"])


@pytest.mark.parametrize("protocol", [{}, {"seeds": {"execution": 3}}, {"timing": {"dt_ms": 1.0}, "seeds": {}}])
def test_inspect_takes_a_run_whose_protocol_names_no_data(capsys, protocol):
    """A saved model has such a protocol, and so has one that was trained from a user's own data loader."""
    Path("run").mkdir()
    stored = torch.load(checkpoint("run/last.ckpt", noisy_bundle(0), seed=0))
    torch.save({"snnfuse": stored["snnfuse"] | {"protocol": protocol}}, "run/last.ckpt")
    assert "a training run" in inspected(capsys, "run")
    write_json("run/metrics.json", {"epochs": 2, "execution_protocol": protocol})
    assert "epochs 2" in inspected(capsys, "run")


def test_a_sweep_of_stimuli_sets_the_batch_and_replays_with_an_edited_slice():
    net = snn.Network("sweep", dt=1 * snn.ms)
    cells = net.population("e", size=3, neuron=snn.LIF())
    net.inject(cells, snn.Step([[0], [5]] * snn.nA), name="pulse")
    fields = {"spike_times": ["e"], "interventions": [snn.DropSpikes(cells[:2], 1.0)], "options": {"duration_ms": 30}}
    spec = snn.ExecutionSpec(bundle=snn.compile(net), **fields, **SMALL)
    result = snn.simulate(spec)
    assert (result.spike_times["e"].rates_hz() > 0).tolist() == [[False, False, False], [False, False, True]]
    assert snn.replay(result.write("run")).identical
    with pytest.raises(snn.SnnError, match=r"values for 2 samples.*has 3 samples"):
        snn.simulate(replace(spec, options={"duration_ms": 30, "batch_size": 3}))
