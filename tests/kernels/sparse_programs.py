"""Random programs of sparse links, and the same programs with dense ones."""

import random
from dataclasses import replace

import numpy as np
import torch

from snn.kernels import Link, Program, Sparse
from snn.kernels.links.sparse import delay_type, index_type
from tests.kernels.programs import fill, lif, smooth


def random_sparse(seed, sources, cells, count, spread=0, shuffled=False):
    """Pairs repeat, and some sources have no connection."""
    rng = np.random.default_rng(seed)
    pairs = np.sort(rng.integers(sources * cells, size=count))
    starts = np.searchsorted(pairs // cells, np.arange(sources + 1))
    delays = rng.integers(spread + 1, size=count).astype(delay_type(spread)) if spread else None
    places = rng.permutation(count) if shuffled else None
    return Sparse(starts, (pairs % cells).astype(index_type(cells)), cells, delays, places)


def sparse_case(seed, steps=11, batches=(1, 3, 17), sizes=(1, 7, 19, 50)):
    """Spiking groups feeding rate groups, wired anyhow. Delays are mixed, and some links share a drive."""
    rng = random.Random(seed)
    groups = {name: lif(name, rng.choice(sizes)) for name in "ab"} | {"c": smooth("c", rng.choice(sizes))}
    inputs = {"x": rng.choice([5, 70]), "y": rng.choice([3, 20])}
    widths = inputs | {f"{name}.{'h' if name == 'c' else 's'}": group.size for name, group in groups.items()}
    wiring = [("x", "a", [0, 2]), ("y", "b", [0, 1]), ("a.s", "c", [0, 3]), ("b.s", "c", [0, 1])]
    optional = [("a.s", "a", [1, 3]), ("a.s", "b", [0, 2]), ("b.s", "a", [1, 2]), ("b.s", "b", [2]), ("c.h", "c", [1])]
    links = {}
    for source, target, delays in wiring + [wire for wire in optional if rng.random() < 0.7]:
        sources, cells = widths[source], groups[target].size
        link = Link(source, target, rng.choice(delays), drive=rng.choice([None, f"into {target}", f"into {target}"]))
        if rng.random() < 0.85:
            count = max(sources * cells // rng.choice([1, 2, 3]), 4) * (source in inputs or rng.random() < 0.9)
            spread = rng.choice([0, 0, 1, 4, 13])
            kind = random_sparse(rng.getrandbits(32), sources, cells, count, spread, rng.random() < 0.3)
            link = replace(link, kind=kind)
        links[f"{source} {target}"] = link
    program = Program(inputs, groups, links, ("a.s", "b.v", "c.h"))
    case = fill(program, steps, rng.choice(batches), seed, density=0.3, continuous=("y",))
    # A saturated tanh has a derivative that is all rounding error, so the rate units get weak input.
    case.weights = {name: weight / 4 if name.endswith("c") else weight for name, weight in case.weights.items()}
    return case


def run_densely(case, backend, **options):
    """`Case.run`, with a dense link for each delay of each sparse one. It uses none of `Sparse`'s methods."""
    links, weights = {}, {}
    for name, link in case.program.links.items():
        kind, weight, drive = link.kind, case.weights[name], case.program.drive_of(name)
        if not isinstance(kind, Sparse):
            links[name], weights[name] = link, weight
            continue
        sources = np.repeat(np.arange(kind.sources), np.diff(kind.starts))
        where = np.zeros(kind.count) if kind.delays is None else kind.delays, sources, kind.targets
        matrices = weight.new_zeros(kind.spread + 1, kind.sources, kind.cells).index_put(
            [torch.tensor(index.astype(np.int64)) for index in where],
            weight if kind.places is None else weight[kind.places],
            accumulate=True,
        )
        for extra, matrix in enumerate(matrices):
            links[name, extra] = Link(link.source, link.target, link.delay + extra, drive=drive)
            weights[name, extra] = matrix
    return replace(case, program=replace(case.program, links=links), weights=weights).run(backend, **options)
