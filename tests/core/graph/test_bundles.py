import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn import SnnError, ms
from snn.graph.recipe import CrossEntropy, TrainSpec
from snn.storage import read_arrays, write_arrays
from tests.core.networks import layer, spikes

FORMAT_1 = Path(__file__).parent / "format_1"


def example():
    neuron = snn.ALIF(tau_mem=snn.Learnable(np.arange(10.0, 15) * ms, low=5 * ms), refractory=2 * ms)
    net = layer(neuron, weight=np.arange(30.0).reshape(6, 5) / 8, mask=np.arange(30).reshape(6, 5) % 4 > 0)
    h = net.populations["h"]
    net.output("mean", snn.readouts.MeanVoltage(source=h.spikes, classes=2, name="mean"))
    net.expose(h.spikes, name="é")
    return snn.compile(net, training=TrainSpec([CrossEntropy(prediction="y", target="label")], surrogate=snn.ArcTan()))


@pytest.fixture
def folder(tmp_path):
    return example().write(tmp_path / "my bundle")


def outputs(bundle):
    run = snn.Model(bundle, backend="reference")({"x": spikes()})
    return run.outputs | run.recordings


def edit(path, change):
    data = json.loads(path.read_text(encoding="utf-8"))
    change(data)
    path.write_text(json.dumps(data))


def test_a_bundle_survives_a_folder_and_a_checkpoint(folder, tmp_path):
    torch.save(example().to_payload(), tmp_path / "payload.pt")
    for loaded in (
        snn.load_bundle(folder),
        snn.Bundle.from_payload(torch.load(tmp_path / "payload.pt", weights_only=True)),
    ):
        assert loaded == example() and loaded.manifest == example().manifest
        torch.testing.assert_close(outputs(loaded), outputs(example()), rtol=0, atol=0)


def test_a_bundle_of_format_1_opens():
    bundle = snn.load_bundle(FORMAT_1)
    assert (
        bundle.graph.digest
        == bundle.manifest["graph_digest"]
        == json.loads((FORMAT_1 / "manifest.json").read_text())["graph_digest"]
    )
    assert bundle.graph.populations["h"].neuron == example().graph.populations["h"].neuron
    assert outputs(bundle)["é"].any()


def test_the_manifest_lists_what_each_element_needs():
    needs = {entry["element"]: entry["features"] for entry in example().manifest["required_capabilities"]["elements"]}
    assert needs["h"] == ["neuron:alif"]
    assert needs["h_h"] == ["synapse:exponential_current", "connection:recurrent", "delay:explicit"]
    assert needs["out_projection"] + needs["mean"] + needs["é"] == [
        "operation:linear",
        "operation:reduce_mean",
        "recording:spikes",
    ]


def test_the_digest_covers_constants_and_arrays():
    nets = [layer(), layer(snn.LIF(tau_mem=21 * ms)), layer(p=0.5), layer(p=0.5, seed=1), layer()]
    assert len({snn.compile(net).graph.digest for net in nets}) == 4


def test_line_endings_do_not_matter(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert snn.load_bundle(folder) == example()


def new_feature(manifest):
    manifest["required_capabilities"]["elements"][0]["features"].append("operation:convolve")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: edit(b / "graph.json", lambda graph: graph.update(dt_ms=2.0)), "graph.json is altered"),
        (lambda b: edit(b / "training.json", lambda recipe: recipe.update(epochs=9)), "training.json is altered"),
        (lambda b: (b / "graph.json").write_text('{"type": "Gr'), "graph.json is truncated"),
        (lambda b: (b / "training.json").unlink(), "training.json is missing"),
        (lambda b: (b / "arrays.npz").unlink(), "arrays.npz"),
        (
            lambda b: write_arrays(b / "arrays.npz", {k: a * 2 for k, a in read_arrays(b / "arrays.npz").items()}),
            "arrays.npz.*altered",
        ),
        (lambda b: edit(b / "manifest.json", lambda manifest: manifest.update(format=2)), "has format 2"),
        (lambda b: edit(b / "manifest.json", lambda manifest: manifest.pop("files")), "altered or incomplete"),
        (lambda b: edit(b / "manifest.json", new_feature), "'h' needs the capability 'operation:convolve'"),
        (shutil.rmtree, "is not a bundle"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(SnnError, match=message) as error:
        snn.load_bundle(folder)
    assert "my bundle" in str(error.value)


def test_writing_replaces_a_bundle_and_nothing_else(folder):
    snn.compile(layer()).write(folder)
    assert snn.load_bundle(folder).training is None
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(SnnError, match="something other than a bundle"):
        example().write(folder)
    assert (folder / "notes.txt").read_text() == "mine"


def test_names_stay_text_in_the_report():
    net = layer()
    net.population("<b>a|`b</b>", size=2, neuron=snn.LIF())
    assert "| `` <b>a\\|`b</b> `` | `2` |" in snn.compile(net).report()
