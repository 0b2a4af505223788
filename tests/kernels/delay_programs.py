"""Programs whose links learn their delays."""

from dataclasses import replace

import numpy as np
import torch

from snn.kernels import Interpolated, Link, Program, Sparse
from snn.kernels.links.sparse import index_type
from tests.kernels.programs import fill, lif
from tests.kernels.sparse_programs import random_sparse


def with_delays(case, seed=0, grid=4):
    """Draws the delays anew, within their bounds. Quarters of a step keep the sums exact."""
    generator, weights = torch.Generator().manual_seed(seed), dict(case.weights)
    for name, link in case.program.links.items():
        if isinstance(link.kind, Interpolated):
            delays = torch.randint(grid * link.kind.spread + 1, weights[name].shape[1:], generator=generator) / grid
            weights[name] = torch.stack([weights[name][0], delays])
    return replace(case, weights=weights)


def delayed_layers(sizes, steps, batch, *, spread, recurrent=False, fan_in=None, seed=0):
    """An input and layers of LIF cells, all to all unless they have a `fan_in`. The first layer may be recurrent."""

    def kind(sources, cells):
        if fan_in:
            return Interpolated(random_sparse(sources, sources, cells, fan_in * cells), spread)
        pairs = np.arange(sources + 1) * cells, np.tile(np.arange(cells, dtype=index_type(cells)), sources)
        return Interpolated(Sparse(*pairs, cells, shape=(sources, cells)), spread)

    groups = {f"g{i}": lif(f"g{i}", size) for i, size in enumerate(sizes[1:])}
    sources = ["x", *(f"{name}.s" for name in groups)]
    links = {f"into {name}": Link(sources[i], name, 0, kind(*sizes[i : i + 2])) for i, name in enumerate(groups)}
    if recurrent:
        links["loop"] = Link("g0.s", "g0", 1, kind(sizes[1], sizes[1]))
    case = fill(Program({"x": sizes[0]}, groups, links, tuple(sources[1:])), steps, batch, seed)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in case.weights.items():  # on a binary grid. Weak recurrence keeps the gradients bounded
        scale = (0.5 if name == "loop" else 2) / (fan_in or case.program.widths[links[name].source]) ** 0.5
        case.weights[name] = (torch.randn(weight.shape, generator=generator) * scale * 64).round() / 64
    return with_delays(case, seed)


def random_delayed_layers(seed):
    """Of any widths, index types, spread and batch size. With 16 steps, a thread may take a run of them."""
    rng = np.random.default_rng(seed)
    wide = rng.random() < 0.3
    sizes = [int(rng.integers(1, 90_000 if wide else 600)) for _ in range(2 + seed % 2)]
    steps, batch, spread = (int(rng.choice(x)) for x in ([2, 5, 16], [1, 5, 9, 32], [1, 3] if wide else [1, 25, 300]))
    case = delayed_layers(sizes, steps, batch, spread=spread, recurrent=rng.random() < 0.5, fan_in=2 * wide, seed=seed)
    return replace(case, history={})
