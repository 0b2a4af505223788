"""Circuits with sparse links on their cycle: small ones anywhere, and large ones on a GPU."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from snn.kernels import Dense, Identity, Link, Masked, Poisson, Program
from snn.kernels.explain import explain
from tests.kernels.circuits import sparse_circuit
from tests.kernels.programs import assert_agree, fill, lif, smooth
from tests.kernels.sparse_programs import random_sparse, sparse_case

pytest.importorskip("triton")

from snn.kernels.gpu import phases, table
from snn.kernels.gpu.launch import Kernel

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


class Calls:
    """Counts Python's launches and replays. Without a GPU it stands in for CUDA graphs.

    A graph's launches then run only when it is replayed, and with the arguments that they were captured with.
    """

    def __init__(self, monkeypatch):
        self.launches = self.replays = self.captures = 0
        self.recording, self.loaded = None, set()
        self.launch, self.real_capture = Kernel.__call__, table.cuda.capture
        monkeypatch.setattr(Kernel, "__call__", lambda *args: self.called(*args))
        monkeypatch.setattr(table.cuda, "capture", self.capture)
        if not GPU:
            monkeypatch.setattr(table, "_capture_conditions", table.conditions)

    def called(self, kernel, *args):
        self.launches += 1
        if self.recording is None:
            self.loaded.add(kernel)
            self.launch(kernel, *args)
        else:
            assert kernel in self.loaded, "a capture must not compile"
            self.recording.append((kernel, *args))

    def capture(self, function, device):
        self.captures += 1
        if GPU:
            repeat = self.real_capture(function, device)
        else:
            self.recording = recorded = []
            function()
            self.recording = None

            def repeat():
                for args in recorded:
                    self.launch(*args)

            repeat()

        def replay():
            self.replays += 1
            repeat()

        return replay

    def during(self, function):
        self.launches = self.replays = self.captures = 0
        function()
        return self.launches, self.replays, self.captures


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.delenv("SNN_CAPTURE", raising=False)
    table._graphs.cache_clear()
    yield Calls(monkeypatch)
    table._graphs.cache_clear()


def with_inexact_weights(case):
    """Sums of these depend on their order, unless they are in fixed point."""
    generator = torch.Generator().manual_seed(0)
    weights = {k: w * (1 + torch.rand(w.shape, generator=generator) / 8) for k, w in case.weights.items()}
    return replace(case, weights=weights)


def in_pieces(case, cuts):
    """The results of running from each cut to the next, as `results` gives them."""
    pieces = []
    for start, stop in pairwise(cuts):
        result = replace(case, inputs={k: x[start:stop] for k, x in case.inputs.items()}).run("triton")
        case = replace(case, state={k: torch.stack(x) for k, x in result.state.items()}, history=result.history)
        pieces.append(result.recorded)
    return results(result._replace(recorded={k: torch.cat([piece[k] for piece in pieces]) for k in pieces[0]}))


def results(result):
    parts = {"recorded": result.recorded, "history": result.history}
    parts["state"] = {name: torch.stack(x) for name, x in result.state.items()}
    return {(part, k): x.cpu() for part, values in parts.items() for k, x in values.items()}


def assert_active(found):
    assert all(0.005 < x.mean() < 0.7 for (part, _), x in found.items() if part == "recorded")


def test_graphs_serve_other_buffers_weights_and_lengths_in_both_directions(calls):
    case = sparse_circuit((12,), 14, 1, fan_out=3, delay=2, spread=3)
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert calls.captures == 4  # after a plain window, of four windows and of two, in each direction
    other = sparse_circuit((12,), 11, 1, fan_out=3, delay=2, spread=3, seed=1)
    assert_agree(other.everything("triton", DEVICE), other.everything("reference"))
    assert (calls.captures, calls.replays) == (4, 4)


def test_python_launches_grow_with_neither_the_steps_nor_the_sparse_links(calls, monkeypatch):
    if not GPU:
        monkeypatch.setattr(calls, "launch", lambda *_: None)  # only the calls are counted

    def counted(groups, steps):
        case = sparse_circuit((5,) * groups, steps, 1, fan_out=2, spread=2).to(DEVICE, grad=False)
        for _ in range(2):
            case.run("triton")
        return calls.during(lambda: case.run("triton"))

    # There is one launch for each Poisson link, and one for the history.
    assert counted(2, 64) == (3, 1, 0)
    assert counted(2, 640) == (3, 10, 0)
    assert counted(4, 640) == (5, 10, 0)


@pytest.mark.parametrize("reason", ["switched off", "watched"])
def test_no_graph_is_made_where_captures_are_ruled_out(calls, monkeypatch, reason):
    case = sparse_circuit((5,), 4, 1, fan_out=2).to(DEVICE, grad=False)
    monkeypatch.setenv("SNN_CAPTURE", "0" if reason == "switched off" else "1")
    with torch.autocast(DEVICE.type, enabled=reason == "watched"):
        found = case.run("triton")
    assert calls.captures == 0
    assert_agree(results(found), results(case.run("reference")), tolerance=0)


def test_a_graph_from_inference_mode_serves_outside_it(calls):
    case = sparse_circuit((5,), 3, 1, fan_out=2).to(DEVICE, grad=False)
    with torch.inference_mode():
        first = results(case.run("triton"))
    assert_agree(results(case.run("triton")), first, tolerance=0)
    assert (calls.captures, calls.replays) == (1, 1)


def test_a_split_run_has_the_bits_of_the_whole():
    case = sparse_circuit((9, 4), 12, 1, fan_out=6, delay=2, spread=5)
    case = with_inexact_weights(case).to(DEVICE, grad=False)
    whole = results(case.run("triton"))
    assert_active(whole)
    assert_agree(in_pieces(case, (0, 3, 12)), whole, tolerance=0)


def mixed_case(kind):
    """Two groups on a cycle of sparse links, one of them undelayed, and of two of another kind that share drives."""
    links = {
        "in": Link("x", "a", drive="into a"),
        "ab": Link("a.s", "b", 0, random_sparse(0, 8, 8, 30, 2), "into b"),
        "other ab": Link("a.s", "b", 2, kind, "into b"),
        "ba": Link("b.h", "a", 2, random_sparse(1, 8, 8, 20, 1), "into a"),
        "other bb": Link("b.h", "b", 3, kind),
    }
    return fill(Program({"x": 5}, {"a": lif("a", 8), "b": smooth("b", 8)}, links, ("a.s", "b.h")), 5, 2, density=0.5)


@pytest.mark.parametrize(
    ("kind", "listed"),
    [(Dense(), True), (Dense(), False), (Masked(torch.eye(8) == 0), True), (Identity(), False)],
    ids=["small dense", "large dense", "masked", "identity"],
)
def test_a_cycle_may_mix_sparse_links_with_other_kinds(kind, listed, calls, monkeypatch):
    monkeypatch.setattr(phases, "_MOST_LISTED", 64 if listed else 63)
    case = mixed_case(kind)
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert bool(calls.captures) == listed


def test_a_cycle_may_bring_the_keys_of_a_poisson_link():
    links = {"in": Link("x", "a"), "keys": Link("a.s", "a", 2, Poisson(0.7, 3))}
    case = fill(Program({"x": 5}, {"a": lif("a", 8)}, links, ("a.s", "a.v")), 5, 2, density=0.5)
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))


def test_explain_says_what_runs():
    def explained(kind):
        case = mixed_case(kind).to(DEVICE)
        return "\n".join(explain(case.program, case.weights, {}, steps=9, batch=2, device=DEVICE, backend="triton"))

    assert "product: a copy, which rules out the graph" in explained(Identity())
    text = explained(Dense())
    assert text.count("product: each spike's row") == text.count("product: a gather over CSR by target") == 2
    assert text.count("transpose: a gather over CSR by source") == 4
    assert "forward: Sparse" in text and "backward: Sparse" in text and "PyTorch form" not in text


@on_gpu
@pytest.mark.parametrize("seed", range(8, 24))
def test_random_programs_match_the_reference(seed):
    case = sparse_case(seed, steps=40, batches=(1, 2, 5, 32))
    assert_agree(case.everything("triton", DEVICE, memory_budget=[None, 1][seed % 2]), case.everything("reference"))


LARGE = {
    "long rows": {"sizes": (3000, 2500, 2000), "steps": 300, "batch": 1, "fan_out": 700, "spread": 60},
    "long windows": {"sizes": (10_000, 2500), "steps": 400, "batch": 2, "fan_out": 100, "delay": 15},
    "wide indices": {"sizes": (70_000, 40_000), "steps": 100, "batch": 1, "fan_out": 20, "spread": 300},
    "training": {"sizes": (10_000,), "steps": 50, "batch": 32, "fan_out": 100},
}


@on_gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_circuits_have_the_cpus_spikes(name):
    case = sparse_circuit(**LARGE[name]).to("cpu", grad=False)
    expected = results(case.run("cpu"))
    assert all(x.any() for x in expected.values())
    assert_agree(results(case.to(DEVICE, grad=False).run("triton")), expected)


@on_gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_circuits_repeat_bit_for_bit_when_split_and_without_graphs(name, monkeypatch):
    """A race between programs would show as a difference."""
    case, steps = with_inexact_weights(sparse_circuit(**LARGE[name])).to(DEVICE, grad=False), LARGE[name]["steps"]
    whole = results(case.run("triton"))
    for cuts in ((0, steps), (0, 1, 38, steps)):
        assert_agree(in_pieces(case, cuts), whole, tolerance=0)
    monkeypatch.setenv("SNN_CAPTURE", "0")
    assert_agree(results(case.run("triton")), whole, tolerance=0)


@on_gpu
@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("spread", [0, 7])
def test_large_gradients_are_the_cpus_and_repeat_bit_for_bit(spread, budget):
    case = replace(sparse_circuit((10_000,), 20, 32, fan_out=100, spread=spread), history={})
    first = case.everything("triton", DEVICE, memory_budget=budget)
    assert_agree(first, case.everything("cpu"))
    assert_agree(case.everything("triton", DEVICE, memory_budget=budget), first, tolerance=0)
