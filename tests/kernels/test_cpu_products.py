"""Every shape of tile that the CPU's products are cut into."""

import random
from dataclasses import replace

import pytest
import torch

from snn.kernels import Link, Masked, Program
from tests.kernels.programs import assert_agree, fill, layer, lif


@pytest.mark.parametrize("size", [7, 8, 23, 48, 65, 112])
def test_any_number_of_rows_matches_the_reference(size, threads):
    threads(1)
    program = layer(size + 3, size, delay=1)
    for batch in (*range(1, 21), 25, 36):
        case = fill(program, 2, batch, seed=batch, density=0.1, continuous=("x",) * (batch % 2))
        assert_agree(case.everything("cpu"), case.everything("reference"))


def test_a_product_deeper_than_a_block_matches_the_reference():
    case = fill(layer(1100, 1030, delay=1), 3, 5, continuous=("x",))
    assert_agree(case.everything("cpu"), case.everything("reference"))


@pytest.mark.parametrize("seed", range(12))
def test_skipping_absent_connections_changes_no_bit(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    groups = {name: lif(name, rng.choice([1, 9, 70, 300])) for name in "ab"}
    links = {
        "xa": Link("x", "a"),
        "aa": Link("a.s", "a", rng.choice([1, 3])),
        "ab": Link("a.s", "b", rng.choice([0, 2])),
    }
    program = Program({"x": rng.choice([3, 90])}, groups, links, ("a.s", "b.v"))
    dense = fill(program, 7, rng.choice([1, 5, 17, 35, 70]), seed, continuous=("x",))
    masks = {
        k: torch.rand(w.shape, generator=generator) < rng.choice([0, 0.02, 0.15]) for k, w in dense.weights.items()
    }
    dense.weights = {name: 4.321 * w * masks[name] for name, w in dense.weights.items()}
    expected = dense.everything("cpu")
    expected |= {("d_weights", name): expected["d_weights", name] * mask for name, mask in masks.items()}
    wired = {name: replace(link, kind=Masked(masks[name])) for name, link in links.items()}
    weights = {name: w.masked_fill(~masks[name], 9) for name, w in dense.weights.items()}
    case = replace(dense, program=replace(program, links=wired), weights=weights)
    assert_agree(case.everything("cpu"), expected, tolerance=0)
