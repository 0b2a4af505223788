"""Links to and from chosen cells, alone on a cycle and beside the kinds of link that read spikes as bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import Link, Plastic, Program, Scatter, Select
from tests.kernels.programs import assert_agree, fill, lif
from tests.kernels.sparse_programs import random_sparse


def part_and_whole():
    """Group "b" hears five cells of "a", and answers five others. One input reaches three cells of "a"."""
    links = {
        "x": Link("x", "a"),
        "one": Link("one", "a", kind=Scatter([69, 0, 17], 70, np.array([0.5, 1, -2])), drive="into a"),
        "ab": Link("a.s", "b", kind=Select([64, 3, 69, 15, 16], 70)),
        "ba": Link("b.s", "a", 2, Scatter([1, 68, 17, 32, 5], 70, 0.75), drive="into a"),
    }
    return Program({"x": 6, "one": 1}, {"a": lif("a", 70), "b": lif("b", 5)}, links, ("a.v", "b.s"))


def test_results_and_gradients_match_the_reference(backend, device):
    case = fill(part_and_whole(), 6, 2, density=0.5, continuous=("one",))
    expected = case.everything("reference")
    assert expected["recorded", "b.s"].any()
    assert_agree(case.everything(backend, device), expected)


def test_a_plastic_link_from_an_input_can_share_their_cycle(backend, device):
    program = part_and_whole()
    kind = Plastic(random_sparse(0, 6, 5, 12, 2), "b.s", lambda w, n, *_: w + n / 64, lambda w, *_: w / 2)
    case = fill(replace(program, links=program.links | {"xb": Link("x", "b", 1, kind)}), 5, 2, density=0.4)
    case.weights["xb"] = case.weights["xb"][None]
    expected, found = case.run("reference"), case.to(device, grad=False).run(backend)
    assert torch.equal(found.weights["xb"].cpu(), expected.weights["xb"])
    assert torch.equal(found.recorded["a.v"].cpu(), expected.recorded["a.v"])


@pytest.mark.parametrize("kind", [Select, Scatter])
@pytest.mark.parametrize("indices", [[], [-1], [4], [1, 1], [0.25, 0.75], [[1]]])
def test_indices_must_be_distinct_places_of_the_row(kind, indices):
    with pytest.raises(ValueError, match="indices"):
        kind(np.array(indices), 4)
