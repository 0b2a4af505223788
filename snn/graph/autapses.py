"""Keeps cells from reaching themselves in a sparse projection between slices that partly overlap.

A rule can skip only the pairs whose two indices are equal. Here it draws with no such limit, and the self-connections
are then removed, or drawn again if the rule fixes a count. `own[source]` is the target that is the same cell, or -1.
"""

from itertools import count

import numpy as np

from snn.errors import SnnError
from snn.graph.rules import FixedIndegree, FixedProbability, FixedTotal, Rows, Rule, Sides
from snn.settings import derive_seed


def check_overlap(rule: Rule, sides: Sides, own: np.ndarray, what: str) -> None:
    """Refuses a rule that cannot do without self-connections."""
    if own.shape != (sides.sources,) or own.dtype.kind != "i" or own.max() >= sides.targets:
        raise SnnError(f"{what}: its stored self-connections do not fit its cells")
    if isinstance(rule, FixedProbability | FixedIndegree | FixedTotal):
        rule.check(sides._replace(skip_autapses=True), what)
    elif own_places := _own_places(rule.rows(sides), own):
        raise SnnError(
            f"{what}: {len(own_places):,} of its connections join a cell to itself, since its slices overlap; "
            "pass allow_autapses=True to keep them"
        )


def without_autapses(rule: Rule, sides: Sides, own: np.ndarray) -> Rows:
    """The rule's connections. Stored seeds rely on these draws, so they can never change."""
    rows = rule.rows(sides)
    if not (places := _own_places(rows, own)):
        return rows
    sources = rows.starts.searchsorted(places, "right") - 1
    kept = Rows(rows.starts - np.searchsorted(places, rows.starts), np.delete(rows.targets, places))
    if isinstance(rule, FixedProbability):
        return kept
    added = sorted(_another(rule, sides, kept, s, int(own[s]), i) for i, s in enumerate(sources.tolist()))
    starts = kept.starts + np.searchsorted([source for source, _ in added], np.arange(len(kept.starts)))
    at = [_places(kept, *pair).stop for pair in added]
    return Rows(starts, np.insert(kept.targets, at, [target for _, target in added]))


def _places(rows: Rows, source: int, target: int) -> range:
    """Where the connections of this pair are, or would be."""
    first, end = rows.starts[source : source + 2]
    return range(*first + rows.targets[first:end].searchsorted(np.array([target, target + 1])))


def _own_places(rows: Rows, own: np.ndarray) -> list[int]:
    return [place for source in np.flatnonzero(own >= 0).tolist() for place in _places(rows, source, own[source])]


def _another(rule: Rule, sides: Sides, rows: Rows, source: int, target: int, index: int) -> tuple[int, int]:
    """The pair that replaces a self-connection: another source if the in-degree is fixed, or else another target."""
    draws = (derive_seed(sides.seed, "autapse", index, attempt) for attempt in count())
    if not isinstance(rule, FixedIndegree):
        return source, (target + 1 + next(draws) % (sides.targets - 1)) % sides.targets
    others = ((source + 1 + draw % (sides.sources - 1)) % sides.sources for draw in draws)
    return next(other for other in others if rule.allow_repeats or not _places(rows, other, target)), target
