"""The GPU's sparse kernels on random shapes, with links of mixed types in one launch, against NumPy's sums."""

import random

import numpy as np
import pytest
import torch

from snn.kernels.fused.padding import padded
from tests.kernels.sparse_programs import random_sparse

pytest.importorskip("triton")

from snn.kernels.gpu import correlate, gather, push
from snn.kernels.gpu.csr import csr_of
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.table import Table

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
SEEDS = range(40 if GPU else 4)
WIDE = (40_000, 70_000)  # past the sign bit of 16 bits, and past all 16


def on_device(x):
    return torch.tensor(x, dtype=torch.float32, device=DEVICE)


def whole_numbers(seed, *shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def ends(kind):
    """Each connection's source, target and delay."""
    delays = np.zeros(kind.count, int) if kind.delays is None else kind.delays.astype(int)
    return np.repeat(np.arange(kind.sources), np.diff(kind.starts)), kind.targets.astype(int), delays


def drive(kind, weight, x, steps):
    """`x` is (spread + steps, batch, sources)."""
    sources, targets, delays = ends(kind)
    out = np.zeros((steps, kind.cells, x.shape[1]))
    for t in range(steps):
        np.add.at(out[t], targets, x[kind.spread + t - delays, :, sources] * weight[:, None])
    return out.transpose(0, 2, 1)


def spike_rows(x):
    """The padding holds what a kernel must not read."""
    rows = torch.ones(*x.shape[:2], padded(x.shape[2]), dtype=HALF, device=DEVICE)
    rows[..., : x.shape[2]] = on_device(x)
    return rows


def by_cell(x):
    return on_device(x).permute(2, 0, 1).contiguous()


@pytest.mark.parametrize("seed", SEEDS)
def test_one_launch_pushes_links_of_any_types(seed):
    rng, links, expected = random.Random(seed), [], []
    steps, batch = rng.choice([1, 4]), rng.choice([1, 2])
    for cells, spread in zip((rng.randint(1, 99), *WIDE), rng.sample([0, 5, 300], 3), strict=True):
        sources = rng.choice([1, 3, 300, 600])
        kind = random_sparse(seed, sources, cells, rng.choice([0, 40, 4000, 4000]), spread)
        weight = whole_numbers(seed, kind.count)
        x = np.random.default_rng(seed).random((kind.spread + steps, batch, sources)) < max(0.05, 1 / sources)
        sums = torch.zeros(steps, batch, padded(cells), dtype=torch.int64, device=DEVICE)
        bound = on_device(2.0**60)  # the unit is then 1
        links.append(push.Pushed(csr_of(kind, DEVICE), on_device(weight), spike_rows(x), kind.spread, sums, bound))
        x[: max(kind.spread - 2, 0)] = False  # the launch takes only two steps of the history
        expected.append(drive(kind, weight, x, steps))
    table = Table(steps, DEVICE)
    push.push(table, links, steps + 2, batch)(table.on_device(), -2)
    for link, wanted in zip(links, expected, strict=True):
        found = link.sums.cpu().numpy()
        assert (found[..., : wanted.shape[2]] == wanted).all() and not found[..., wanted.shape[2] :].any()


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-3, 1, 1e30])
def test_pushed_sums_are_rounded_once_at_any_scale(scale):
    kind, rng = random_sparse(0, 50, 7, 3000, 2), np.random.default_rng(0)
    weight, x = (rng.lognormal(0, 2, 3000) * scale).astype(np.float32), rng.random((4, 1, 50)) < 0.9
    out = torch.empty(2, 1, 16, device=DEVICE)
    push.product(csr_of(kind, DEVICE), on_device(weight), spike_rows(x), 2, out, add=False)
    np.testing.assert_allclose(out[..., :7].cpu(), drive(kind, weight, x, 2), rtol=2.0**-24, atol=2.0**-126 * 500)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_makes_the_drive_nan(bad):
    kind, weight, out = random_sparse(0, 5, 7, 20), torch.ones(20, device=DEVICE), torch.zeros(1, 1, 16, device=DEVICE)
    weight[3] = bad
    push.product(csr_of(kind, DEVICE), weight, spike_rows(np.ones((1, 1, 5))), 0, out, add=False)
    assert out[..., :7].isnan().all()


@pytest.mark.parametrize("seed", SEEDS)
def test_one_launch_gathers_links_of_any_types(seed):
    rng, links, expected = random.Random(seed), [], []
    steps, batch = [(1, 1), (3, 4), (7, 5), (2, 32)][seed % 4]
    for add in (False, True):
        cells = rng.randint(1, 9)
        total = whole_numbers(seed, steps, batch, cells)
        out = torch.nn.functional.pad(on_device(total), (0, padded(cells) - cells))
        total *= add
        for sources, spread in ((rng.randint(1, 99), rng.choice([0, 300])), (WIDE[add], rng.choice([0, 2]))):
            kind = random_sparse(seed, sources, cells, rng.choice([0, 5 * cells, 9 * cells]), spread)
            weight, x = whole_numbers(seed, kind.count), whole_numbers(seed, kind.spread + steps, batch, sources)
            connections = csr_of(kind, DEVICE, by_target=True)
            weights = connections.arrange(on_device(weight))
            links.append(gather.Gathered(connections, weights, by_cell(x), kind.spread, out, add))
            total += drive(kind, weight, x, steps)
        expected.append((out, total))
    table = Table(steps, DEVICE)
    gather.gather(table, links, steps, batch, backward=False)(table.on_device(), 0)
    for out, total in expected:
        assert (out[..., : total.shape[2]].cpu().numpy() == total).all()


def test_a_gathered_sum_has_the_same_bits_in_any_batch():
    kind, generator = random_sparse(0, 6, 40, 100), torch.Generator().manual_seed(0)
    weight, d_drive = (torch.randn(shape, generator=generator).to(DEVICE) for shape in ((100,), (40, 1, 20)))
    found = []
    for batch in (1, 5, 8, 20):
        out, values = torch.empty(1, batch, 16, device=DEVICE), d_drive[..., :batch].contiguous()
        gather.product(gather.Gathered(csr_of(kind, DEVICE), weight, values, 0, out, False), backward=True)
        found.append(out[0, 0, :6])
    assert all(torch.equal(x, found[0]) for x in found) and found[0].all()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_weight_gradient_sums_over_steps_and_samples(seed):
    rng = random.Random(seed)
    cells, spread = [(WIDE[0], 0), (WIDE[1], 3), (30, 300), (1, 0)][seed % 4]
    steps, batch, kind = (
        rng.randint(1, 30),
        rng.randint(1, 5),
        random_sparse(seed, rng.randint(1, 9), cells, 150, spread),
    )
    x, d_drive = whole_numbers(seed, kind.spread + steps, batch, kind.sources), whole_numbers(1, steps, batch, cells)
    sources, targets, delays = ends(kind)
    expected = sum((x[kind.spread + t - delays, :, sources] * d_drive[t, :, targets]).sum(1) for t in range(steps))
    found = correlate.weight_gradient(csr_of(kind, DEVICE), by_cell(x), kind.spread, by_cell(d_drive), steps)
    assert (found.cpu().numpy() == expected).all()


def test_a_table_inside_a_users_cuda_graph_is_not_copied_from_the_host(monkeypatch):
    """The graph would repeat that copy after the host's memory had been reused."""
    monkeypatch.setattr("snn.kernels.gpu.table._is_being_captured", lambda _: True)
    monkeypatch.delattr(Table, "_on_host")
    table, entries = Table(5, DEVICE), [-3, 0, (1 << 62) + 1]
    table.add(entries)
    assert table.on_device().tolist() == [0, 5, *entries]
