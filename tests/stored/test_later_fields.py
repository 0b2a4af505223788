"""A field that is added with a default changes no digest, and what was stored before it still replays and resumes."""

import json
import shutil
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import pytest
import torch

import snn
from snn import SnnError, ms
from snn.dynamics.base import REGISTRY, Dynamics, is_built_in
from snn.execution.options import intervention_row
from snn.graph.codec import Stored
from snn.graph.recipe import AdamW, CrossEntropy
from snn.graph.stored_keys import MODEL_KEYWORDS
from snn.inputs.augment import Augmentation
from snn.inputs.snapshot import Snapshot
from snn.training import train
from tests.stored import networks
from tests.training.tiny import assert_identical, run, tiny_bundle, tiny_network, tiny_snapshot, tiny_spec

STORED = Path(__file__).parent
RELEASED_DIGESTS = json.loads((STORED / "digests-0.1.json").read_text())


def family(cls):
    return {cls}.union(*map(family, cls.__subclasses__()))


@pytest.fixture
def add_field(monkeypatch):
    """Gives a dataclass and its subclasses a keyword field, as if its source had been edited."""

    def add(root, name, make_field):
        for cls in [cls for cls in family(root) if "__dataclass_fields__" in vars(cls)]:
            inherited = {key: vars(cls)[key] for key in ("__dataclass_fields__", "__dataclass_params__")}
            namespace = {"__annotations__": {name: object}, name: make_field()}
            if hasattr(cls, "__post_init__"):
                namespace["__post_init__"] = cls.__post_init__
            parent = type("Parent", (), inherited)  # a real subclass would register itself
            edited = dataclass(frozen=True, kw_only=True)(type(cls.__name__, (parent,), namespace))
            for attribute in ("__dataclass_fields__", "__init__", name):
                monkeypatch.setattr(cls, attribute, vars(edited)[attribute], raising=False)

    return add


@pytest.fixture
def later_release(add_field):
    """Every stored class and every built-in model has gained a field."""
    for cls in (Stored, snn.DropSpikes, snn.AddPoissonSpikes, snn.ScaleProjection, Augmentation):
        add_field(cls, "maximize", lambda: field(default=False))  # a name that PyTorch's AdamW also takes
    add_field(Dynamics, "lag", lambda: snn.constant(0.002 * snn.s, "ms"))  # it is held in another unit than declared


def test_networks_have_the_digests_of_the_release():
    assert networks.digests() == RELEASED_DIGESTS


def test_fields_at_their_defaults_change_no_digest(later_release):
    graph = networks.weights().graph
    assert "maximize" in vars(graph.projections["h_h"]) and graph.populations["h"].neuron.value("lag") == 2
    assert networks.digests() == RELEASED_DIGESTS


def test_fields_off_their_defaults_are_stored(later_release, tmp_path):
    plain = tiny_bundle(tiny_network(weight=snn.Normal(0, 1)))
    graph = plain.graph
    changed = [
        replace(plain, graph=replace(graph, projections={"x_h": replace(graph.projections["x_h"], maximize=True)})),
        tiny_bundle(tiny_network(weight=snn.Normal(0, 1, maximize=True))),
        tiny_bundle(tiny_network(snn.LIF(lag=3 * ms), snn.Normal(0, 1))),
        *(
            replace(plain, training=replace(plain.training, **change))
            for change in (
                {"maximize": True},
                {"optimizer": AdamW(lr=0.05, maximize=True)},
                {"objectives": [CrossEntropy(prediction="logits", target="label", maximize=True)]},
                {"surrogate": snn.ArcTan()},
                {"surrogate": snn.ArcTan(lag=3 * ms)},
            )
        ),
    ]
    assert len({str(bundle.manifest["files"]) for bundle in (plain, *changed)}) == 1 + len(changed)
    for bundle in changed:
        assert snn.load_bundle(bundle.write(tmp_path / "bundle")).manifest == bundle.manifest


def test_a_field_from_a_later_release_is_refused_by_name(later_release, monkeypatch, tmp_path):
    tiny_bundle(tiny_network(weight=snn.Normal(0, 1, maximize=True))).write(tmp_path / "bundle")
    monkeypatch.undo()
    with pytest.raises(SnnError, match=r"Normal has the field 'maximize'.*upgrade"):
        snn.load_bundle(tmp_path / "bundle")


def test_the_stored_run_replays_continues_and_resumes(later_release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "project"))
    protocol = Snapshot.protocol

    def with_later_key(*args, **keywords):
        record = protocol(*args, **keywords)
        record["dataset_binding"]["encoder"]["later"] = None
        return record

    monkeypatch.setattr(Snapshot, "protocol", with_later_key)
    replayed = snn.replay("run")
    # The last bits of an output depend on the processor. Spikes and the protocol do not.
    assert [line for line in replayed.differences if not line.startswith("outputs.npz")] == []
    stored = snn.storage.read_arrays("run/outputs.npz")["y"]
    torch.testing.assert_close(replayed.result.outputs["y"], torch.tensor(stored))

    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=30, max_rate_hz=200)
    data = snn.DatasetSnapshotBinding("snapshot.npz", "x", "stored", "train", encoder, target_id="label")
    spec = snn.ExecutionSpec(bundle="bundle", checkpoint="last.ckpt", dataset_binding=data, device="cpu")
    assert snn.simulate(spec, runtime_state="state.npz").runtime_state.completed_steps == 60
    assert [row["epoch"] for row in train(spec, epochs=2, progress=False).history] == [0, 1]


def test_interventions_and_augmentation_are_recorded_as_in_the_release(later_release, tmp_path):
    changes = snn.DropSpikes("h", 0.5, 1), snn.AddPoissonSpikes("h", 9, 1), snn.ScaleProjection("x_h", 2)
    assert list(map(intervention_row, changes)) == [
        {"kind": "drop_spikes", "population_id": "h", "probability": 0.5, "seed": 1},
        {"kind": "add_poisson_spikes", "population_id": "h", "rate_hz": 9, "seed": 1},
        {"kind": "scale_projection", "projection_id": "x_h", "factor": 2},
    ]
    assert intervention_row(snn.ScaleProjection("x_h", 2, maximize=True))["maximize"] is True
    binding = tiny_snapshot(tmp_path / "train.npz", channel_dropout=0.25)
    protocol = snn.inputs.snapshot.open_snapshot(tiny_bundle().graph, binding).protocol(0)
    assert protocol["dataset_binding"]["augmentation"] == {"max_shift_steps": 0, "channel_dropout": 0.25, "seed": 0}


class Synapse(snn.ExponentialCurrent, name="later_fields"):
    pass


class Surrogate(snn.ArcTan, name="later_fields"):
    pass


def test_stored_runs_survive_a_new_keyword_on_a_users_models(add_field, tmp_path):
    def declared(**keywords):
        net = tiny_network(networks.Biased(**keywords))
        net.connect(net.inputs["x"], net.populations["h"].excitatory, name="slow", synapse=Synapse())
        return tiny_spec(tmp_path, tiny_bundle(net, surrogate=Surrogate()))

    spec = declared()
    whole, first = run(spec, epochs=2), run(spec, epochs=1, out_dir=tmp_path / "trained")
    folder = spec.bundle.write(tmp_path / "bundle")
    simulation = snn.ExecutionSpec(bundle=folder, dataset_binding=spec.dataset_binding, backend="reference")
    snn.simulate(simulation).write(tmp_path / "simulated")

    for cls in (networks.Biased, Synapse, Surrogate):
        add_field(cls, "extra", lambda: snn.constant(1.0))
    assert snn.load_bundle(folder).manifest == spec.bundle.manifest
    assert snn.replay(tmp_path / "simulated").identical
    again = replace(declared(), checkpoint=first.last_checkpoint)
    assert_identical(run(again, epochs=2).parameters, whole.parameters)
    loaded = snn.simulate(replace(simulation, bundle=again.bundle, checkpoint=first.last_checkpoint))
    assert_identical(loaded.parameters, first.parameters)
    with pytest.raises(SnnError, match=r"values\.extra was 1\.0 and is now 2\.0"):
        run(replace(declared(extra=2.0), checkpoint=first.last_checkpoint), epochs=2)


def test_every_built_in_model_has_its_keywords_written_down():
    for (role, kind), model in REGISTRY.items():
        if is_built_in(model):
            assert set(MODEL_KEYWORDS[role][kind]) <= {each.name for each in fields(model)}, kind
