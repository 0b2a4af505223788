import hashlib
import json

import numpy as np
import pytest
import torch

import snn
from tests.core.inputs.support import graph, saved, spikes
from tests.core.networks import layer

X = spikes()


def resolve(g, **inputs):
    return snn.resolve_dense_array_bindings(g, inputs=inputs)


def from_file(path, g):
    return snn.resolve_dense_array_bindings(g, bindings=snn.load_dense_array_bindings(path, g))


def test_the_protocol_describes_a_replay(tmp_path):
    path = saved(tmp_path / "in.npz", x=X, valid=np.ones((12, 3), "u1"))
    g, dataset = graph(dt=0.1, mask=True), {"identity": "toy", "split": "test", "shuffle": False}
    resolved = snn.resolve_dense_array_bindings(
        g, bindings=snn.load_dense_array_bindings(path, g), seed=7, protocol={"dataset": dataset, "note": "é"}
    )
    source = {"kind": "file", "path": str(path), "digest": "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()}
    rows = [("valid", [12, 3], "bool", "mask"), ("x", [12, 3, 4], "float32", "spikes")]
    assert json.loads(json.dumps(resolved.protocol)) == {
        "schema": "tools/snnsim.execution-protocol/v1",
        "binding_schema": "tools/snnsim.dense-array-binding/v1",
        "representation": "dense_array",
        "inputs": [
            dict(input_id=name, representation="dense_array", shape=shape, dtype=dtype, signal_type=kind)
            | {"unit": g.inputs[name].unit, "source": source | {"array": name}}
            for name, shape, dtype, kind in rows
        ],
        "dataset": dataset | {"sample_cap": 3, "batch_size": 3},
        "timing": {"dt_ms": 0.1, "steps": 12, "duration_ms": 1.2},
        "masks": ["valid"],
        "seeds": {"execution": 7},
        "note": "é",
    }
    assert (resolved.tensors["x"].dtype, resolved.tensors["valid"].dtype) == (torch.float32, torch.bool)


def test_tensors_become_in_memory_bindings():
    direct = resolve(graph(), x=torch.tensor(X))
    bound = snn.resolve_dense_array_bindings(graph(), bindings=[snn.DenseArrayBinding("x", torch.tensor(X))])
    assert direct.protocol == bound.protocol
    assert direct.protocol["inputs"][0]["source"] == {"kind": "memory"}
    np.testing.assert_array_equal(direct.tensors["x"], X)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">u2", "u4", ">u8", "i8", "f2", ">f4", "f8", "longdouble"])
def test_ordinary_files_give_the_same_spikes(tmp_path, dtype):
    value, g = np.asfortranarray(X.astype(dtype)), graph()
    np.save(tmp_path / "entrée 1.npy", value)
    np.savez_compressed(tmp_path / "entrée 1.npz", x=value)
    np.savez(tmp_path / "alias.npz", input_spikes=value)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(from_file(path, g).tensors["x"], X)


def test_any_tensor_layout_gives_the_same_spikes():
    x, g = torch.tensor(X), graph()
    for value in (x.bfloat16(), x.float().requires_grad_(), x.to_sparse(), x.mT.contiguous().mT, X.tolist()):
        np.testing.assert_array_equal(resolve(g, x=value).tensors["x"], X)


def test_a_missing_batch_axis_means_one_sample():
    tensors = resolve(graph(mask=True), x=X[:, 0], valid=np.ones(12)).tensors
    assert (tensors["x"].shape, tensors["valid"].shape) == ((12, 1, 4), (12, 1))


def test_npy_binds_only_to_a_graph_with_one_input(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(snn.SnnError, match="exactly one graph input"):
        snn.load_dense_array_bindings(tmp_path / "x.npy", graph(x=4, y=4))


def test_npz_binds_by_input_id(tmp_path):
    tensors = from_file(saved(tmp_path / "a.npz", y=~X, x=X), graph(x=4, y=4)).tensors
    np.testing.assert_array_equal(tensors["y"], ~X)
    with pytest.raises(snn.SnnError, match=r"\['x'\], found \['arr_0'\]"):
        from_file(saved(tmp_path / "a.npz", arr_0=X), graph())


def test_other_file_types_are_refused(tmp_path):
    with pytest.raises(snn.SnnError, match=r"expected an \.npy or \.npz"):
        snn.load_dense_array_bindings(tmp_path / "x.pt", graph())


REFUSALS = {
    "missing input": ({"c": None}, r"missing \['c'\]"),
    "unexpected input": ({"z": X}, r"unexpected \['z'\]"),
    "other duration": ({"c": X[:5]}, r"\(5, 3\) for input 'c'"),
    "other batch size": ({"valid": np.ones((12, 2))}, r"\(12, 2\) for input 'valid'"),
    "swapped time and batch": ({"c": X.swapaxes(0, 1)}, "input 'c'.*swapped"),
    "channels before time": ({"x": X.transpose(1, 2, 0)}, "'x'.*time first and channels last"),
    "other width": ({"x": X[..., :2]}, r"'x' must have shape \('time', 'batch', 4\), got \(12, 3, 2\)"),
    "other rank": ({"valid": X}, "'valid' must have shape"),
    "no steps": ({"x": X[:0]}, "'x' must have at least one step"),
    "nan": ({"c": np.where(X, np.nan, 0)}, "'c' must hold finite.*nan"),
    "infinite as float32": ({"c": X * 1e300}, "'c' must hold finite float32"),
    "nan spikes": ({"x": np.where(X, np.nan, 0)}, "'x'.*binary.*nan"),
    "counts as spikes": ({"x": X * 2}, "'x'.*binary.*got 2 at index"),
    "fractions as spikes": ({"x": X / 2}, "'x'.*binary.*got 0.5"),
    "pixels as spikes": ({"x": X * 255}, "'x'.*pixels in 0-255"),
    "soft mask": ({"valid": np.full((12, 3), 0.5)}, "'valid'.*zero or one"),
    "complex": ({"c": X * 1j}, "'c' must hold real numeric"),
    "text": ({"c": X.astype(str)}, "'c' must hold real numeric"),
}


@pytest.mark.parametrize(("change", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_mismatch_names_the_input(change, message):
    inputs = {"x": X, "c": X * 0.3, "valid": np.ones((12, 3))} | change
    with pytest.raises(snn.SnnError, match=message):
        resolve(graph(mask=True, x=4, c=4), **{name: value for name, value in inputs.items() if value is not None})


def test_an_input_is_bound_once():
    binding = snn.DenseArrayBinding("x", X)
    with pytest.raises(snn.SnnError, match=r"duplicate \['x'\]"):
        snn.resolve_dense_array_bindings(graph(), bindings=[binding, binding])
    with pytest.raises(snn.SnnError, match="not both"):
        snn.resolve_dense_array_bindings(graph(), bindings=[binding], inputs={"x": X})


def test_provenance_and_metadata_must_be_json():
    with pytest.raises(snn.SnnError, match="source of input 'x' must be a JSON"):
        snn.resolve_dense_array_bindings(graph(), bindings=[snn.DenseArrayBinding("x", X, {"a": object()})])
    with pytest.raises(snn.SnnError, match="metadata must be a JSON"):
        snn.resolve_dense_array_bindings(graph(), inputs={"x": X}, protocol={"a": float("nan")})


def test_booleans_whose_bytes_are_255_are_single_spikes():
    bundle = snn.compile(layer(width=4))
    plain, pillow = (
        snn.simulate(snn.ExecutionSpec(bundle=bundle, inputs={"x": x}, backend="cpu")).outputs["y"]
        for x in (X, (X * np.uint8(255)).view(bool))
    )
    assert plain.any() and torch.equal(plain, pillow)


def test_masked_entries_are_refused():
    with pytest.raises(snn.SnnError, match="input 'x' has masked entries"):
        resolve(graph(), x=np.ma.masked_array(X, X))
