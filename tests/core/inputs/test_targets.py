import numpy as np
import pytest
import torch

import snn
from snn.graph.recipe import CrossEntropy, MeanSquaredError, TrainSpec
from tests.core.inputs.support import saved

LABEL = CrossEntropy(prediction="out", target="label")
ONE, TWO = TrainSpec([LABEL]), TrainSpec([LABEL, MeanSquaredError(prediction="out", target="value")])


def test_targets_load_by_id_with_their_provenance(tmp_path):
    path = saved(tmp_path / "t.npz", label=np.arange(3, dtype="u1"), value=np.ones((3, 2)))
    bindings = snn.load_target_array_bindings(path, TWO)
    tensors, rows = snn.resolve_target_array_bindings(TWO, bindings=bindings, sample_count=3)
    assert [tensor.dtype for tensor in tensors.values()] == [torch.int64, torch.float32]
    assert [(row["shape"], row["source"]["array"]) for row in rows] == [([3], "label"), ([3, 2], "value")]


def test_npy_serves_only_a_recipe_with_one_target(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(3))
    assert snn.load_target_array_bindings(tmp_path / "t.npy", ONE)[0].target_id == "label"
    with pytest.raises(snn.SnnError, match="exactly one target"):
        snn.load_target_array_bindings(tmp_path / "t.npy", TWO)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (dict(targets={"other": [0, 1]}), r"missing \['label'\], unexpected \['other'\]"),
        (dict(targets={"label": [0.0, 0.5]}), "integer label"),
        (dict(targets={"label": [0, 1, 2]}), "each of the 2 samples"),
        (dict(bindings=[snn.TargetArrayBinding("label", [0, 1])] * 2), "duplicate"),
        (dict(bindings=[snn.TargetArrayBinding("label", [0, 1])], targets={"label": [0, 1]}), "not both"),
    ],
)
def test_bad_targets_are_refused(request_, message):
    with pytest.raises(snn.SnnError, match=message):
        snn.resolve_target_array_bindings(ONE, sample_count=2, **request_)


@pytest.mark.parametrize("labels", [[2.0, 0.0], [[2], [0]], np.array([[2], [0]], "f2")])
def test_labels_from_a_table_are_plain_labels(labels):
    tensors, _ = snn.resolve_target_array_bindings(ONE, targets={"label": labels}, sample_count=2)
    assert tensors["label"].dtype == torch.int64 and tensors["label"].tolist() == [2, 0]
