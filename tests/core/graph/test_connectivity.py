"""A connectivity that is defined only here, and whose weight is no matrix, works throughout."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import snn
from snn.graph import codec, wiring
from snn.graph.connectivity import AllToAll, Connectivity, Masked
from snn.graph.stored_keys import RECORD_KEYS
from snn.kernels import LinkKind
from tests.core.networks import assert_agree, observed, spikes, start

SIZE = 6


class Elementwise(LinkKind):
    def weight_shape(self, sources, cells):
        return (cells,)

    def product(self, x, weight):
        return x * weight

    def transpose(self, d_drive, weight):
        return d_drive * weight

    def weight_gradient(self, x, d_drive, weight):
        return (x * d_drive).sum(0)


@pytest.fixture
def diagonal(monkeypatch):
    monkeypatch.setattr(codec, "_CLASSES", dict(codec._CLASSES))
    monkeypatch.setitem(RECORD_KEYS, "Diagonal", ("sources", "targets"))

    @dataclass(frozen=True, eq=False)
    class Diagonal(Connectivity, stored_as="Diagonal"):
        @property
        def weight_shape(self):
            return (self.targets,)

        @property
        def count(self):
            return self.targets

        def fan_in(self):
            return 1

        def without_autapses(self):
            raise snn.SnnError("every connection is an autapse")

        def to_dense(self, weight):
            return weight.diag()

        def link_kind(self):
            return Elementwise()

    with monkeypatch.context() as patch:
        patch.setattr(wiring, "from_keywords", lambda sources, targets, *_: Diagonal(sources, targets))
        return layer()


def layer(**keywords):
    net, x = start(SIZE)
    h = net.population("h", size=SIZE, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), **keywords)
    net.output("spikes", h.spikes)
    return snn.compile(net)


def test_it_is_drawn_reported_run_and_exported_like_its_masked_equal(diagonal):
    pytest.importorskip("nir")
    masked = layer(mask=np.eye(SIZE))
    assert masked.graph.parameters["x_h.weight"].initializer == diagonal.graph.parameters["x_h.weight"].initializer
    assert "6 parameters" in repr(diagonal)
    ours, theirs = (snn.Model(bundle, backend="reference") for bundle in (diagonal, masked))
    theirs.load_weights({"x_h.weight": ours.weights()["x_h.weight"].diag()})
    actual, expected = (observed(model, {"x": spikes()}) for model in (ours, theirs))
    assert expected["spikes"].any()
    assert_agree(actual, expected | {"grad x_h.weight": expected["grad x_h.weight"].diag()})
    np.testing.assert_array_equal(*(snn.nir.to_nir(model).nodes["x_h"].weight for model in (ours, theirs)))


def test_it_is_stored_and_a_release_without_it_names_it(diagonal, tmp_path):
    loaded = snn.load_bundle(diagonal.write(tmp_path / "bundle"))
    assert loaded == diagonal and loaded.graph.connectivity("x_h.weight").weight_shape == (SIZE,)
    del codec._CLASSES["Diagonal"]
    with pytest.raises(snn.SnnError, match=r"'Diagonal'.*upgrade"):
        snn.load_bundle(tmp_path / "bundle")


@pytest.mark.parametrize(
    "connectivity",
    [AllToAll(3, 4), AllToAll(3, 3).without_autapses(), Masked(3, 3, np.tri(3, dtype=bool)).without_autapses()],
)
def test_count_fan_in_and_link_agree_with_the_dense_view(connectivity):
    weight = connectivity.draw(snn.Constant(1.0, scaling="fan_in"), torch.Generator())
    dense, kind = connectivity.to_dense(weight), connectivity.link_kind()
    assert dense.count_nonzero() == connectivity.count
    torch.testing.assert_close(dense.sum(0), dense.any(0).double())
    assert torch.equal(kind.product(torch.eye(3).double(), kind.prepare(weight)), dense)
    connectivity.zero_absent_(weight)
    assert torch.equal(weight, dense)
