"""The order of work within a window of steps, for a stage that has lists of connections on its cycle."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from snn.kernels.fused.passes import Buffer, Pass, Product, Stage, Update
from snn.kernels.links import Dense, Interpolated, LinkKind, Masked, Plastic, Sparse

_LONGEST_WINDOW = 64  # steps. A longer one saves no time, and lengthens the ring buffers
_MOST_LISTED = 1 << 22  # dense weights. Past this, a matrix product repays a Python call for each window


class _Holds(StrEnum):
    SUMS = auto()
    BOUND = auto()


def sums_of(drive: Buffer) -> Buffer:
    """The name of the ring buffer that spikes are pushed to, as `push.Pushed` describes it."""
    return Buffer(_Holds.SUMS, drive)


def bound_of(drive: Buffer) -> Buffer:
    """The name of the bound that sets the unit of those sums."""
    return Buffer(_Holds.BOUND, drive)


def holds_sums(buffer: Buffer) -> bool:
    return buffer.holds is _Holds.SUMS


class Phase(NamedTuple):
    """Groups with no undelayed link between them, which one launch updates, and the products that come first."""

    updates: range
    others: tuple[Product, ...]
    """Those that are not lists of connections. Python calls each, for each window."""
    gathered: tuple[tuple[Product, ...], ...]
    """Those of each launch: the links with one tap for each connection, then those with two."""
    pushed: tuple[Product, ...]
    plastic: tuple[Product, ...]

    @property
    def listed(self) -> list[Product]:
        return [product for launch in (*self.gathered, self.pushed) for product in launch]


@dataclass(frozen=True)
class Phases:
    each: tuple[Phase, ...]
    window: int
    """So many steps run at a time."""
    rings: dict[Buffer, int]
    """The number of rows in the ring buffer of each drive that spikes are pushed to."""
    only_pushed: frozenset[Buffer]
    """The drives that need no buffer of floats."""
    gathered_from: frozenset[Buffer]
    """The buffers whose copies by cell the updates must write too."""


def lists_connections(kind: LinkKind) -> bool:
    """Whether a kind is a list of connections, which is kept as CSR."""
    return type(kind) in (Sparse, Interpolated, Plastic)


def is_pushed(work: Pass, product: Product) -> bool:
    """Whether a product over a list of connections is event-driven. If not, it is a gather."""
    return product.source.buffer in work.binary and not _has_two_taps(product)


def _has_two_taps(product: Product) -> bool:
    return type(product.link.kind) is Interpolated


def is_listed(work: Pass, product: Product) -> bool:
    """Whether a product runs over a list of connections. A small dense link joins the sparse ones of its cycle."""
    kind, pairs = product.link.kind, work.widths[product.source.buffer] * work.widths[product.target]
    return lists_connections(kind) or (type(kind) in (Dense, Masked) and pairs <= _MOST_LISTED)


def phases_of(work: Pass, stage: Stage) -> Phases:
    floats = {product.target for product in stage.before}

    def writing(products: list[Product]) -> tuple[Product, ...]:
        """The products run in another order than the stage's, so another may be the first to write a target."""
        ordered = []
        for product in products:
            ordered.append(product._replace(add=product.target in floats))
            floats.add(product.target)
        return tuple(ordered)

    phases = []
    for updates in _independent(stage.updates):
        products = [product for i in updates for product in stage.updates[i].products]
        plastic = tuple(product for product in products if isinstance(product.link.kind, Plastic))
        products = [product for product in products if product not in plastic]
        targets = [product.target for product in products]
        products.sort(key=lambda product: targets.index(product.target))
        listed = [product for product in products if is_listed(work, product)]
        others = writing([product for product in products if not is_listed(work, product)])
        one_tap = writing([product for product in listed if not (is_pushed(work, product) or _has_two_taps(product))])
        two_taps = writing([product for product in listed if _has_two_taps(product)])
        gathered = tuple(launch for launch in (one_tap, two_taps) if launch)
        phases.append(Phase(updates, others, gathered, tuple(p for p in listed if is_pushed(work, p)), plastic))

    # A step's spikes change the plastic weights that the next step reads.
    window = 1 if any(phase.plastic for phase in phases) else min(stage.shortest_delay, _LONGEST_WINDOW)
    rings: dict[Buffer, int] = {}
    for product in (product for phase in phases for product in phase.pushed):
        rings[product.target] = max(rings.get(product.target, 0), window + product.link.kind.spread)
    sources = frozenset(p.source.buffer for phase in phases for launch in phase.gathered for p in launch)
    return Phases(tuple(phases), window, rings, frozenset(rings.keys() - floats), sources)


def _independent(updates: tuple[Update, ...]) -> list[range]:
    """Cuts the updates before each one that reads, without a delay, what one since the last cut emits."""
    cuts = [0]
    for i, update in enumerate(updates):
        emitted = {view.buffer for earlier in updates[cuts[-1] : i] for view in earlier.emits}
        if any(product.link.delay == 0 and product.source.buffer in emitted for product in update.products):
            cuts.append(i)
    return [range(first, end) for first, end in zip(cuts, [*cuts[1:], len(updates)], strict=True)]
