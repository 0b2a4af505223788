"""Threads that share one sample, each with a strip of the cells. Weights here round, so the order of sums shows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import Identity, Link, Masked, Poisson, Program, Sparse
from snn.kernels.cpu import division, engine
from snn.kernels.cpu import threads as pool
from tests.kernels.programs import assert_agree, fill, lif
from tests.kernels.sparse_programs import random_sparse, sparse_case


@pytest.fixture
def strips(monkeypatch):
    """Makes the smallest run worth sharing, and collects the number of strips of each job."""
    for module, name in (division, "_ROUND_CELLS"), (division, "_STRIP_CELLS"), (engine, "_THREAD_START"):
        monkeypatch.setattr(module, name, 1)
    seen, run_job = set(), engine.CpuEngine._run_job

    def noting(self, work, assembly, *rest):
        seen.add(assembly.strips)
        run_job(self, work, assembly, *rest)

    monkeypatch.setattr(engine.CpuEngine, "_run_job", noting)
    return seen


def circuit(seed, steps=60):
    """A random sparse program, with every other kind of link beside it."""
    case = sparse_case(seed, sizes=(40, 130, 333))
    program, size = case.program, case.program.groups["a"].size
    mask = torch.rand(size, size, generator=torch.Generator().manual_seed(seed)) < [0.03, 0.5][seed % 2]
    links = {
        "keys": Link("keys", "a", kind=Poisson(0.7, seed), drive="into a"),
        "same": Link("z", "a", kind=Identity()),
        "all": Link("one", "b", kind=Identity(), drive="into b"),
        "masked": Link("a.s", "a", 2, Masked(mask)),
        "sparse": Link("x", "a", 1, random_sparse(seed, program.inputs["x"], size, 4 * size, 3), "into a"),
    }
    inputs = program.inputs | {"keys": 8, "z": size, "one": 1}
    case = fill(replace(program, inputs=inputs, links=program.links | links), steps, 1 + seed % 2, seed, 0.1, ("y",))
    case.inputs["keys"] = torch.randint(
        256, case.inputs["keys"].shape, generator=torch.Generator().manual_seed(0)
    ).byte()
    return case


def rounding(case):
    return replace(case, weights={name: weight * 0.7123 for name, weight in case.weights.items()})


def assert_same_bits(found, expected):
    torch.testing.assert_close(found._asdict(), expected._asdict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_no_bit_depends_on_the_thread_count(seed, strips, threads):
    case = rounding(circuit(seed))
    threads(1)
    alone = case.run("cpu")
    assert alone.recorded["a.s"].any()
    for count in 3, 4:
        threads(count)
        assert_same_bits(case.run("cpu", memory_budget=[None, 1][count % 2]), alone)
    assert strips == {1, 3, 4}


@pytest.mark.parametrize("seed", range(10))
def test_a_run_split_in_two_has_the_bits_of_the_whole(seed, strips, threads):
    threads(3)
    case, cut = rounding(circuit(seed)), 1 + 5 * seed
    whole = case.run("cpu")
    first = replace(case, inputs={name: x[:cut] for name, x in case.inputs.items()}).run("cpu")
    state, inputs = {k: torch.stack(x) for k, x in first.state.items()}, {k: x[cut:] for k, x in case.inputs.items()}
    second = replace(case, inputs=inputs, state=state, history=first.history).run("cpu")
    recorded = {name: torch.cat([x, second.recorded[name]]) for name, x in first.recorded.items()}
    assert_same_bits(second._replace(recorded=recorded), whole)


@pytest.mark.parametrize("seed", range(4))
def test_gradients_follow_a_forward_pass_in_strips(seed, strips, threads):
    threads(3)
    case = circuit(seed, steps=12)
    assert_agree(case.everything("cpu", memory_budget=[None, 1][seed // 2]), case.everything("reference"))
    assert strips == {1, 3} or (seed % 2 and strips == {1})  # two samples with a tape go in slices


@pytest.mark.parametrize("trouble", ["one thread comes", "threads nap at once"])
def test_a_job_ends_without_some_of_its_threads(trouble, strips, threads, monkeypatch):
    case = rounding(circuit(0))
    threads(1)
    alone = case.run("cpu")
    threads(4)
    if trouble == "one thread comes":
        spawning = pool._spawning
        monkeypatch.setattr(pool, "_spawning", lambda function, argument, _: spawning(function, argument, 1))
    else:
        monkeypatch.setattr(engine, "_longest_wait", lambda *_: 0)
    assert_same_bits(case.run("cpu"), alone)
    assert 4 in strips


@pytest.mark.parametrize(("cells", "spread"), [(70_000, 0), (70_000, 2), (200, 300)])
def test_indices_wider_than_the_usual_ones(cells, spread, strips, threads):
    threads(2)
    link = Link("x", "a", kind=random_sparse(0, 30, cells, 3000, spread))
    for batch in 1, 20 if cells < 1000 else 6:
        case = fill(Program({"x": 30}, {"a": lif("a", cells)}, {"in": link}, ("a.v",)), 4, batch, continuous=("x",))
        assert_agree(case.everything("cpu"), case.everything("reference"))


def test_connections_past_two_to_the_31(threads):
    """The first source never fires, so its 2^31 connections are zeros that the system never has to store."""
    first = 2**31 + 5
    try:
        targets, weight = np.zeros(first + 2, np.uint16), np.zeros(first + 2, np.float32)
    except MemoryError:
        pytest.skip("it needs 12 GiB of address space")
    targets[first:], weight[first:] = (1, 3), (0.25, 0.5)
    link = Link("x", "a", kind=Sparse(np.array([0, first, first + 2]), targets, 4))
    case = fill(Program({"x": 2}, {"a": lif("a", 4)}, {"in": Link("x", "a")}, ("a.v",)), 1, 1)
    case = replace(case, program=replace(case.program, links={"in": link}), weights={"in": torch.from_numpy(weight)})
    case = replace(case, inputs={"x": torch.tensor([[[False, True]]])}, state={"a": torch.zeros(2, 1, 4)})
    assert case.run("cpu").recorded["a.v"].tolist() == [[[0, 0.25, 0, 0.5]]]


def test_targets_out_of_order_are_refused_before_threads_share_them(strips, threads):
    threads(2)
    link = Link("x", "a", kind=Sparse(np.array([0, 2]), np.array([199, 0], np.uint16), 200))
    with pytest.raises(ValueError, match="must ascend"):
        fill(Program({"x": 1}, {"a": lif("a", 200)}, {"in": link}), 5, 1).run("cpu")


@pytest.mark.parametrize("cells", [5, 200, 333])
@pytest.mark.parametrize("alike", [False, True])
def test_one_to_one_links_from_counts_and_floats(cells, alike, strips, threads):
    threads(3)
    kind = Sparse(np.arange(cells + 1), np.arange(cells, dtype=np.uint16), cells)
    links = {name: Link(name, "a", kind=kind, drive="both") for name in "xy"}
    case = fill(Program({"x": cells, "y": cells}, {"a": lif("a", cells)}, links, ("a.v",)), 256, 1, continuous=("y",))
    case.inputs["x"] = 3 * case.inputs["x"].byte()
    if alike:  # the product then reads only one weight
        case.weights["x"].fill_(0.25)
    torch.testing.assert_close(case.run("cpu").recorded, case.run("reference").recorded)
