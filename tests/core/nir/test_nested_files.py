"""Files whose subgraph declares a wrong input shape, as Rockpool writes them, against NIR's equations."""

from itertools import pairwise

import h5py
import numpy as np
import pytest
import torch

import snn

nir = pytest.importorskip("nir")


def write_recurrent(path, inputs=4, hidden=6, outputs=3):
    """Two layers. The first is a subgraph whose Input has the width of the network's input, not its own."""
    rng = np.random.default_rng(0)

    def affine(size, sources):
        return nir.Affine(rng.normal(0.7, 2, (size, sources)), rng.normal(0, 0.3, size))

    def cells(size):
        return nir.CubaLIF(*(np.full(size, value) for value in (0.002, 0.005, 0.9, 0.0, 1.0)))

    nodes = {"input": nir.Input([inputs]), "lif": cells(hidden), "lin": affine(hidden, hidden)}
    edges = [("input", "lif"), ("lif", "lin"), ("lin", "lif"), ("lif", "output")]
    layer = nir.NIRGraph(nodes | {"output": nir.Output([hidden])}, edges, type_check=False)
    nodes = {"input": nir.Input([inputs]), "fc1": affine(hidden, inputs), "hidden": layer}
    nodes |= {"fc2": affine(outputs, hidden), "lif2": cells(outputs), "output": nir.Output([outputs])}
    nir.write(path, nir.NIRGraph(nodes, list(pairwise(nodes)), type_check=False))
    with h5py.File(path, "r+") as file:  # Files of NIR 0.2 have neither of these.
        for cell in ("hidden/nodes/lif", "lif2"):
            del file[f"node/nodes/{cell}/v_reset"], file[f"node/nodes/{cell}/w_in"]
    return path


def plain_loop(path, x, dt_s):
    """The spikes of both layers by forward Euler, from the file's arrays and without the nir package."""
    with h5py.File(path) as file:
        keys = ("fc1", "hidden/nodes/lin", "fc2", "hidden/nodes/lif", "lif2")
        fc1, loop, fc2, *layers = ({k: v[()] for k, v in file[f"node/nodes/{key}"].items()} for key in keys)
    current, voltage = [0.0, 0.0], [0.0, 0.0]

    def affine(node, values):
        return values @ node["weight"].T + node["bias"]

    def fire(i, drive):
        cell = layers[i]
        current[i] = current[i] + dt_s / cell["tau_syn"] * (drive - current[i])
        v = voltage[i] + dt_s / cell["tau_mem"] * (cell["v_leak"] - voltage[i] + cell["r"] * current[i])
        voltage[i] = np.where(v > cell["v_threshold"], 0.0, v)
        return (v > cell["v_threshold"]).astype(float)

    hidden, output = [np.zeros(len(loop["bias"]))], []
    for step in x.astype(float):
        hidden.append(fire(0, affine(fc1, step) + affine(loop, hidden[-1])))
        output.append(fire(1, affine(fc2, hidden[-1])))
    return np.array(hidden[1:]), np.array(output)


def assert_follows_the_equations(path, x, backend, dt_s):
    net = snn.nir.from_nir(path, dt=1 * snn.ms, peer_dt=dt_s * snn.s, signal_type="continuous")
    with torch.no_grad():
        run = snn.Model(snn.compile(net), backend=backend)({"input": torch.from_numpy(x)}, record=["hidden_lif.spikes"])
    ours = run.recordings["hidden_lif.spikes"], run.outputs["output"]
    for spikes, expected in zip(ours, plain_loop(path, x, dt_s), strict=True):
        assert 30 < expected.sum() < 0.8 * expected.size
        np.testing.assert_array_equal(spikes, expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_subgraph_with_a_wrongly_declared_input_imports(tmp_path, backend):
    x = (np.random.default_rng(1).random((200, 4, 4)) < 0.4).astype(np.float32)
    assert_follows_the_equations(write_recurrent(tmp_path / "nested.nir"), x, backend, dt_s=0.001)


def test_widths_that_really_differ_within_a_subgraph_are_refused(tmp_path):
    with h5py.File(write_recurrent(tmp_path / "nested.nir"), "r+") as file:
        loop = file["node/nodes/hidden/nodes/lin"]
        del loop["weight"]
        loop["weight"] = np.ones((6, 5))
    with pytest.raises(snn.SnnError, match=r"'hidden/lin'.*takes 5 channels.*emits 6"):
        snn.nir.from_nir(tmp_path / "nested.nir", dt=1 * snn.ms)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_rockpools_braille_network_follows_the_equations(real_data, backend):
    """Its time constants count steps, as if a step were one second. Inputs of 0 and 1 are too weak to fire it."""
    x = np.random.default_rng(1).normal(0, 10, (10, 4, 12)).repeat(20, axis=0).astype(np.float32)
    assert_follows_the_equations(real_data / "nir" / "rockpool_braille.nir", x, backend, dt_s=1.0)
