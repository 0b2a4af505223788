"""Learnable delays on the GPU: the kernels against NumPy's sums, whole programs, and large ones on a real device."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import Interpolated, Link, Program
from snn.kernels.explain import explain
from snn.kernels.fused.padding import padded
from tests.kernels.delay_programs import delayed_layers, with_delays
from tests.kernels.programs import assert_agree, fill, lif, smooth
from tests.kernels.sparse_programs import random_sparse

pytest.importorskip("triton")

from snn.kernels.gpu import by_cell as copies
from snn.kernels.gpu import correlate, gather
from snn.kernels.gpu.csr import weighted
from snn.kernels.gpu.launch import HALF
from tests.kernels.test_triton_sparse_circuits import DEVICE, GPU, calls, in_pieces, on_gpu, results  # noqa: F401
from tests.kernels.test_triton_sparse_products import by_cell, ends, on_device, whole_numbers

SHAPES = [(1, 1), (3, 5), (6, 8), (5, 33), (17, 12), (18, 10), (5, 104), (2, 4)]
"""Steps and batches that take each length of run, with and without vectors, and more than one piece of a gradient."""


def random_link(seed, sources, cells, count, spread):
    """Its kind, and weights and delays on a grid on which sums are exact. Delays reach both of their bounds."""
    kind = Interpolated(random_sparse(seed, sources, cells, count), spread)
    delays = np.random.default_rng(seed).integers(-1, 4 * spread + 2, count).clip(0, 4 * spread) / 4
    return kind, whole_numbers(seed + 1, count), delays


@pytest.mark.parametrize("seed", range(80 if GPU else len(SHAPES)))
def test_products_and_tap_gradients_are_numpys(seed, monkeypatch):
    monkeypatch.setattr(gather, "multiprocessors", lambda _: 1)  # so that these small shapes take runs on a GPU too
    rng, (steps, batch) = random.Random(seed), SHAPES[seed % len(SHAPES)]
    sources, cells, spread = rng.randint(3, 40), rng.randint(3, 40), [1, 5, 200, 256, 300][seed % 5]
    kind, weights, delays = random_link(seed, sources, cells, rng.choice([2, 7]) * min(sources, cells), spread)
    x, d_drive = (whole_numbers(seed + n, spread + steps, batch, n) for n in (sources, cells))
    source, target, _ = ends(kind.connections)
    whole = np.minimum(delays.astype(int), spread - 1)
    drive, d_x, d_taps = np.zeros((steps, cells, batch)), np.zeros((steps, sources, batch)), np.zeros((2, len(whole)))
    for t in range(steps):
        for tap, share in enumerate((1 + whole - delays, delays - whole)):
            past, future = x[spread + t - whole - tap, :, source], d_drive[t + whole + tap, :, target]
            np.add.at(drive[t], target, past * (weights * share)[:, None])
            np.add.at(d_x[t], source, future * (weights * share)[:, None])
            d_taps[tap] += (past * d_drive[t, :, target]).sum(1)

    taps = kind.prepare(on_device(np.stack([weights, delays])))
    for backward, values, shift, expected in ((False, x, spread, drive), (True, d_drive, 0, d_x)):
        width, add = expected.shape[1], rng.random() < 0.5
        out = torch.ones(steps + 1, batch, padded(width), device=DEVICE)
        connections = weighted(kind, taps, by_target=not backward)
        gather.product(gather.Gathered(*connections, by_cell(values), shift, out[:steps], add), backward)
        assert (out[:steps, :, :width].cpu().numpy() == expected.transpose(0, 2, 1) + add).all()
        assert (out[steps] == 1).all() and (out[..., width:] == 1).all()
    connections = weighted(kind, taps, by_target=True)[0]
    found = correlate.tap_gradients(connections, by_cell(x), spread, by_cell(d_drive), steps)
    assert (found.cpu().numpy() == d_taps).all()


@pytest.mark.parametrize("sources", [40_000, 70_000])
def test_tap_gradients_read_wide_indices(sources):
    kind, weights, _ = random_link(0, sources, 3, 40, 1)
    x, d_drive, (source, target, _) = whole_numbers(0, 2, 1, sources), whole_numbers(1, 1, 1, 3), ends(kind.connections)
    connections = weighted(kind, kind.prepare(on_device(np.stack([weights, 0 * weights]))), by_target=True)[0]
    found = correlate.tap_gradients(connections, by_cell(x), 1, by_cell(d_drive), 1)
    assert (found.cpu().numpy() == x[::-1, 0, source] * d_drive[0, 0, target]).all()


@pytest.mark.parametrize("backward", [False, True])
def test_a_sum_of_taps_has_the_same_bits_in_any_run_of_steps(backward, monkeypatch):
    monkeypatch.setattr(gather, "multiprocessors", lambda _: 1)
    kind, generator = Interpolated(random_sparse(0, 6, 6, 30), 3), torch.Generator().manual_seed(0)
    weight, values = (3 * torch.rand(shape, generator=generator).to(DEVICE) for shape in ((2, 30), (6, 19, 8)))
    connections, found = weighted(kind, kind.prepare(weight), by_target=not backward), []
    for steps, batch in ((16, 8), (4, 8), (4, 1)):
        out, part = torch.empty(steps, batch, 16, device=DEVICE), values[..., :batch].contiguous()
        gather.product(gather.Gathered(*connections, part, 0 if backward else 3, out, False), backward)
        found.append(out[:4, 0, :6])
    assert all(torch.equal(x, found[0]) for x in found) and found[0].all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, HALF, torch.float32], ids=str)
def test_a_copy_by_cell_reads_strided_rows_of_any_type(dtype):
    x = on_device(whole_numbers(0, 9, 14, 75)).abs().to(dtype).transpose(0, 1)[1:, 1:, 3:]
    copy = torch.full((70, 15, 8), -1.0, device=DEVICE)
    copies.transpose(x, copy[:, 1:-1])
    assert torch.equal(copy[:, 1:-1], x[..., :70].permute(2, 0, 1).float()) and (copy[:, [0, -1]] == -1).all()


def mixed_cycle(steps=5, batch=2):
    """Links of one and two taps, pushed and gathered, sparse and dense, share the drives of a cycle."""
    links = {
        "in": Link("x", "a", 0, Interpolated(random_sparse(0, 5, 8, 30), 2), "into a"),
        "ab": Link("a.s", "b", 0, Interpolated(random_sparse(1, 8, 8, 30, shuffled=True), 2), "into b"),
        "fixed ab": Link("a.s", "b", 2, random_sparse(2, 8, 8, 20, 1), "into b"),
        "bb": Link("b.h", "b", 3, drive="into b"),
        "aa": Link("a.s", "a", 2, Interpolated(random_sparse(3, 8, 8, 0), 1), "into a"),
        "ba": Link("b.h", "a", 2, Interpolated(random_sparse(4, 8, 8, 20), 4), "into a"),
    }
    program = Program({"x": 5}, {"a": lif("a", 8), "b": smooth("b", 8)}, links, ("a.s", "b.h"))
    return with_delays(fill(program, steps, batch, density=0.5))


def test_a_cycle_may_mix_learnable_delays_with_other_kinds(calls):  # noqa: F811
    case = mixed_cycle()
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert calls.captures


def test_a_cycle_with_a_long_shortest_delay_takes_runs_of_steps(monkeypatch):
    monkeypatch.setattr(gather, "multiprocessors", lambda _: 1)
    links = {"in": Link("x", "a"), "loop": Link("a.s", "a", 5, Interpolated(random_sparse(0, 6, 6, 15), 2))}
    case = with_delays(fill(Program({"x": 5}, {"a": lif("a", 6)}, links, ("a.s",)), 12, 8, density=0.5))
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))


def test_a_graph_serves_the_delays_of_a_later_call(calls):  # noqa: F811
    for seed in range(2):
        case = delayed_layers((3, 4), 3, 1, spread=3, recurrent=True, seed=seed)
        assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert (calls.captures, calls.replays) == (2, 2)


@pytest.mark.parametrize("recurrent", [False, True])
def test_python_launches_grow_with_neither_the_steps_nor_the_delays(recurrent, calls, monkeypatch):  # noqa: F811
    if not GPU:
        monkeypatch.setattr(calls, "launch", lambda *_: None)  # only the calls are counted

    def launches(steps, spread):
        case = delayed_layers((3, 4, 5), steps, 2, spread=spread, recurrent=recurrent)
        return [calls.during(lambda: case.everything("triton", DEVICE))[0] for _ in range(3)][-1]

    assert launches(64, 2) == launches(640, 2) == launches(64, 300)


def test_explain_says_that_nothing_is_left_to_pytorch():
    case = mixed_cycle().to(DEVICE)
    text = "\n".join(explain(case.program, case.weights, {}, steps=9, batch=2, device=DEVICE, backend="triton"))
    assert text.count("product: a gather over CSR by target") == 5 and text.count("product: each spike's row") == 1
    assert "forward: Sparse" in text and "backward: Sparse" in text and "PyTorch" not in text


LARGE = {
    "spoken digits": {"sizes": (140, 256, 256, 20), "steps": 100, "batch": 256, "spread": 25},
    "long delays": {"sizes": (140, 256, 20), "steps": 1000, "batch": 30, "spread": 300},
    "recurrent": {"sizes": (140, 256, 20), "steps": 100, "batch": 64, "spread": 25, "recurrent": True},
    "sparse": {"sizes": (70_000, 5000), "steps": 40, "batch": 8, "spread": 9, "recurrent": True, "fan_in": 50},
}


def without_history(case):
    """The gradient of a history is PyTorch's work, in no fixed order."""
    return replace(case, history={})


@on_gpu
@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("name", LARGE)
def test_large_networks_have_the_cpus_spikes_and_gradients_and_repeat_bit_for_bit(name, budget):
    case = without_history(delayed_layers(**LARGE[name]))
    first = case.everything("triton", DEVICE, memory_budget=budget)
    assert all(x.any() for (part, _), x in first.items() if part in ("recorded", "d_weights"))
    assert_agree(first, case.everything("cpu"))
    assert_agree(case.everything("triton", DEVICE, memory_budget=budget), first, tolerance=0)


@on_gpu
@pytest.mark.parametrize("name", LARGE)
def test_a_split_run_of_a_large_network_has_the_bits_of_the_whole(name):
    case = with_delays(delayed_layers(**LARGE[name]), grid=1000).to(DEVICE, grad=False)
    assert_agree(in_pieces(case, (0, 1, 23, LARGE[name]["steps"])), results(case.run("triton")), tolerance=0)


@on_gpu
@pytest.mark.parametrize("recurrent", [False, True])
def test_training_does_not_wait_for_the_device(recurrent):
    case = without_history(delayed_layers((30, 40, 10), 20, 8, spread=5, recurrent=recurrent)).to(DEVICE)
    try:
        for mode in ("default", "error"):  # the first call copies the connections
            torch.cuda.set_sync_debug_mode(mode)
            torch.use_deterministic_algorithms(False)
            sum(x.sum() for x in case.run("triton").recorded.values()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad[1].any() for weight in case.weights.values())


@on_gpu
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_users_cuda_graph_follows_the_delays(recurrent):
    case, later = (delayed_layers((30, 40, 10), 20, 8, spread=5, recurrent=recurrent, seed=seed) for seed in (0, 1))
    case, graph = case.to(DEVICE, grad=False), torch.cuda.CUDAGraph()
    case.run("triton")
    with torch.cuda.graph(graph):
        result = case.run("triton")
    for name, weight in case.weights.items():
        weight.copy_(later.weights[name])
    expected = results(case.run("triton"))  # its tables reuse the pinned memory that is free
    graph.replay()
    assert_agree(results(result), expected, tolerance=0)
