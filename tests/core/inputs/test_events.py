import numpy as np
import pytest
import torch

import snn
from tests.core.inputs.support import event_arrays, graph, saved, spikes

X = spikes()
RESOLUTION = {
    "coordinates": "zero_based_integer_steps",
    "ordering": "step,batch,channel",
    "duplicates": "reject",
    "materialization": "binary_dense",
}


def from_file(folder, g, arrays):
    bindings = snn.load_event_stream_bindings(saved(folder / "events.npz", **arrays), g)
    return snn.resolve_event_stream_bindings(g, bindings=bindings)


def test_events_become_binary_spikes_with_a_protocol(tmp_path):
    resolved = from_file(tmp_path, graph(), event_arrays(X))
    np.testing.assert_array_equal(resolved.tensors["x"], X)
    protocol, (row,) = resolved.protocol, resolved.protocol["inputs"]
    assert protocol["binding_schema"] == "tools/snnsim.event-stream-binding/v1"
    assert protocol["representation"] == row["representation"] == "event_stream"
    assert protocol["resolution"] == RESOLUTION
    assert row["event_count"] == X.sum()
    assert row["source"]["arrays"] == {key: key for key in event_arrays(X)}
    assert row["source"]["digest"].startswith("sha256:")


def test_a_file_for_several_inputs_prefixes_its_keys(tmp_path):
    dense = {"x": X, "y": ~X}
    arrays = {f"{name}.{key}": array for name in dense for key, array in event_arrays(dense[name]).items()}
    g = graph(x=4, y=4)
    tensors = from_file(tmp_path, g, arrays).tensors
    np.testing.assert_array_equal(torch.stack([tensors["x"], tensors["y"]]), [X, ~X])
    with pytest.raises(snn.SnnError, match="prefix"):
        from_file(tmp_path, g, event_arrays(X))
    with pytest.raises(snn.SnnError, match=r"\(11, 3\) for input 'y'"):
        from_file(tmp_path, g, arrays | {f"y.{key}": array for key, array in event_arrays(X[1:]).items()})


def test_events_mix_with_dense_masks_and_continuous_inputs():
    g, events = graph(mask=True, x=4, c=4), [snn.EventStreamBinding("x", **event_arrays(X))]
    resolved = snn.resolve_input_bindings(g, event_bindings=events, inputs={"valid": X[..., 0], "c": X / 4})
    np.testing.assert_array_equal(resolved.tensors["x"] / 4, resolved.tensors["c"])
    protocol = resolved.protocol
    assert protocol["binding_schema"] == "tools/snnsim.mixed-input-bindings/v1"
    assert (protocol["representation"], protocol["masks"]) == ("mixed", ["valid"])
    assert protocol["resolution"] == {"event_stream": RESOLUTION}
    with pytest.raises(snn.SnnError, match="share their duration"):
        snn.resolve_input_bindings(g, event_bindings=events, inputs={"valid": X[1:, :, 0], "c": X[1:]})
    with pytest.raises(snn.SnnError, match=r"duplicate \['x'\]"):
        snn.resolve_input_bindings(g, event_bindings=events, inputs={"valid": X[..., 0], "c": X, "x": X})


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u2", "u4", ">u8"])
def test_narrow_coordinates_do_not_overflow(tmp_path, dtype):
    dense = spikes(120, 5, 100)
    arrays = {key: np.array(value, dtype, ndmin=1) for key, value in event_arrays(dense).items()}
    np.testing.assert_array_equal(from_file(tmp_path, graph(x=100), arrays).tensors["x"], dense)


def test_an_empty_event_list_is_silence(tmp_path):
    resolved = from_file(tmp_path, graph(), dict(steps=[], batches=[], channels=[], steps_count=5, batch_size=2))
    np.testing.assert_array_equal(resolved.tensors["x"], np.zeros((5, 2, 4)))


REFUSALS = {
    "duplicate": (dict(steps=[1, 1], batches=[0, 0], channels=[2, 2]), r"duplicate event.*\(1, 0, 2\)"),
    "steps out of order": (dict(steps=[1, 0]), "ordered by step"),
    "batches out of order": (dict(steps=[0, 0], batches=[1, 0]), "ordered by step"),
    "channels out of order": (dict(steps=[0, 0], batches=[0, 0], channels=[1, 0]), "ordered by step"),
    "step at the end": (dict(steps=[0, 5]), r"'steps' of input 'x'.*out of bounds.*\[0, 5\), got 5"),
    "negative step": (dict(steps=[-1, 0]), "'steps'.*out of bounds"),
    "huge unsigned step": (dict(steps=np.array([0, 2**64 - 1], "u8")), "'steps'.*out of bounds"),
    "batch past the size": (dict(batches=[0, 2]), "'batches'.*out of bounds"),
    "channel past the width": (dict(channels=[0, 4]), "'channels'.*out of bounds"),
    "float coordinates": (dict(steps=[0.0, 1.0]), "one-dimensional integer"),
    "boolean coordinates": (dict(steps=[False, True]), "one-dimensional integer"),
    "nested coordinates": (dict(steps=[[0, 1]]), "one-dimensional integer"),
    "unequal lengths": (dict(steps=[0]), "equal lengths"),
    "no steps": (dict(steps_count=0), "steps_count.*expected a positive whole number"),
    "fractional count": (dict(steps_count=5.5), "steps_count.*expected a positive whole number"),
    "two batch sizes": (dict(batch_size=[2, 2]), "batch_size.*expected a positive whole number"),
    "enormous duration": (dict(steps_count=10**15), "limit"),
    "enormous batch": (dict(batch_size=10**15), "limit"),
    "missing key": (dict(channels=None), r"missing keys \['channels'\]"),
    "unexpected key": (dict(weights=[1, 2]), r"unexpected keys \['weights'\]"),
}


@pytest.mark.parametrize(("change", "message"), REFUSALS.values(), ids=REFUSALS)
def test_bad_events_are_refused_with_the_file(tmp_path, change, message):
    arrays = dict(steps=[0, 1], batches=[0, 1], channels=[0, 1], steps_count=5, batch_size=2) | change
    with pytest.raises(snn.SnnError, match=message) as refusal:
        from_file(tmp_path, graph(), {key: value for key, value in arrays.items() if value is not None})
    assert "events.npz" in str(refusal.value)


def test_events_feed_only_spike_inputs():
    with pytest.raises(snn.SnnError, match=r"input 'c'.*'spikes'.*'continuous'"):
        snn.resolve_event_stream_bindings(graph(c=4), bindings=[snn.EventStreamBinding("c", **event_arrays(X))])


def test_any_window_of_events_reads_the_same():
    stream = snn.bind_inputs(graph(), event_bindings=[snn.EventStreamBinding("x", **event_arrays(X))]).inputs["x"]
    for start, stop in [(0, 1), (3, 9), (11, 12), (4, 4)]:
        np.testing.assert_array_equal(stream.read(start, stop, "cpu"), X[start:stop])
