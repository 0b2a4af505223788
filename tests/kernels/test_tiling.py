"""What every tiling must satisfy, over thousands of seeded graphs, and circuits of several populations at work."""

import random
from collections import Counter

import pytest
import torch

from snn.kernels import Dense, Link, Program
from snn.kernels.fused.padding import padded
from snn.kernels.fused.passes import Buffer, Holds, Pass, Product, Stage, Update, View
from tests.kernels.circuits import SHARED_BYTES, random_size
from tests.kernels.programs import assert_agree, fill, lif
from tests.kernels.sparse_programs import random_sparse

tiling = pytest.importorskip("snn.kernels.gpu.tiling")


def random_stage(rng):
    """A stage as the tiling sees it: sizes, and the sources of each group. No step is needed, so none is traced."""
    largest, density = rng.choice([100, 400, 3000, 40_000]), rng.random()
    sizes = {f"g{i}": random_size(rng, largest) for i in range(rng.randint(1, 5))}
    widths = {Buffer(kind, name): size for name, size in sizes.items() for kind in (Holds.CARRY, Holds.SIGNAL)}
    updates, kind = [], random_sparse(0, 1, 1, 1) if rng.random() < 0.1 else Dense()
    for name, following in zip(sizes, [*sizes][1:] + [*sizes][:1], strict=True):  # a stage's groups lie on a cycle
        sources = [source for source in sizes if rng.random() < density or (source == following != name)]
        products = [
            Product(s + name, Link(s, name, 1, kind), View(Buffer(Holds.SIGNAL, s)), Buffer(Holds.DRIVE, name))
            for s in sources
        ]
        updates.append(Update(name, tuple(products), None, (), ()))
    binary = frozenset(Buffer(Holds.SIGNAL, name) for name in sizes if rng.random() < 0.8)
    stage = Stage((), tuple(updates))
    return Pass((stage,), False, widths, {}, binary), stage


@pytest.mark.parametrize("shared_bytes", sorted({*SHARED_BYTES.values()}))
def test_every_tiling_is_one_that_triton_and_the_chip_accept(shared_bytes):
    rng, schemes = random.Random(shared_bytes), Counter()
    for _ in range(4000):
        work, stage = random_stage(rng)
        chosen = tiling.tile(work, stage, shared_bytes)
        schemes[chosen.scheme] += 1
        sizes = [work.widths[Buffer(Holds.CARRY, update.group)] for update in stage.updates]
        sources = [[product.source.buffer for product in update.products] for update in stage.updates]
        fan_ins = [sum(padded(work.widths[buffer]) for buffer in buffers) for buffers in sources]

        assert all(n.bit_count() == 1 for n in (chosen.warps, chosen.samples, chosen.cells)), (chosen, sizes)
        assert chosen.warps <= 8 and chosen.cells >= 16
        assert (chosen.scheme is tiling.Scheme.FREE) == (not any(sources))
        if chosen.scheme is tiling.Scheme.SOLO:  # a thread has 255 registers
            weights = sum(size * fan_in for size, fan_in in zip(sizes, fan_ins, strict=True))
            assert chosen.cells >= max(sizes) and chosen.held * weights / (32 * chosen.warps) < 200, (chosen, sizes)
        if chosen.scheme is tiling.Scheme.TILES:
            assert 4 * max(fan_ins) * chosen.cells < shared_bytes, (chosen, sizes)
        if chosen.scheme is tiling.Scheme.EVENTS:
            assert all(buffer in work.binary for buffers in sources for buffer in buffers)
    assert min(schemes[scheme] for scheme in tiling.Scheme) > 50


@pytest.mark.parametrize("sizes", [(64, 16), (48, 12), (20, 70, 9)])
def test_small_fully_connected_circuits_match_the_reference_on_triton(sizes):
    groups = {name: lif(name, size) for name, size in zip("abc", sizes, strict=False)}
    links = {"in": Link("x", "a")} | {s + t: Link(f"{s}.s", t, 1) for s in groups for t in groups}
    case = fill(Program({"x": 10}, groups, links, ("a.s", "b.s")), 3, 2)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_agree(case.everything("triton", device), case.everything("reference"))
