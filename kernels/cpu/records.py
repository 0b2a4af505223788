"""The records through which Python describes a pass to compiled code. Every field is a 64-bit integer.

Addresses and strides are in bytes. Python builds a record as a named tuple, and compiled code reads it through the
dtype of the same name in capitals.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

BITS, BOOLEANS, BYTES, FLOATS = -1, 0, 1, 4
"""What the elements of a buffer are. Bytes hold counts. A boolean is true for any byte but 0. Only the routines of
sparse, plastic and select links ever get bits."""
PACKED = -1
"""As a time stride: each tile of samples has its own stretch of memory, in which its steps follow without a gap."""


class When(IntEnum):
    """When a phase runs, for one tile of samples."""

    EACH_BLOCK = 0
    EACH_STEP = 1
    FIRST = 2
    LAST = 3


class Work(IntEnum):
    """What an operation is, which decides its views and how its function is called."""

    UPDATE = 0
    """The views are the rule's carry, feeds, table rows and emits."""
    PRODUCT = 1
    """The views are the target, the source, the weight and the structure."""
    WEIGHT_GRADIENT = 2
    """The views are the drive's gradient, the source, the sums so far and the structure."""
    TRANSPOSE_AT = 3
    """The views are those of a product, then the forward source of a link that is not linear, or a gate."""
    WEIGHT_UPDATE = 4
    """The views are the spikes, a plastic link's weights, its structure, and its rule's signals and table rows."""


class BufferRecord(NamedTuple):
    """Where the rows of a buffer are."""

    address: int
    element: int = FLOATS
    plane_stride: int = 0
    time_stride: int = 0
    row_stride: int = 0
    """From one sample to the next within a tile, or from one row of a weight to the next."""
    sample_stride: int = 0
    """Times the number of a tile's first sample, this finds the tile."""
    thread_stride: int = 0
    """Times the number of a slice or a strip, this finds memory that each has to itself."""
    ring: int = 0
    """If not 0, this is a ring buffer, which keeps step `t` in row `t % ring`."""


class ViewRecord(NamedTuple):
    buffer: int
    shift: int
    plane: int
    offset: int = 0
    """From the start of a row to a strip's first cell."""


class Operation(NamedTuple):
    work: Work
    first_view: int
    function: int
    sources: int
    cells: int
    """Of the strip."""
    add: bool
    spread: int = 0
    """How many later steps it reaches. In a prologue it runs for that many steps before the chunk."""
    first_cell: int = 0
    # The rest describe a weight update.
    rule: int = 0
    """The update that was generated for the rule."""
    on_source: bool = False
    own_signals: int = 0
    """How many signals the rule reads of the cell that fired."""
    other_signals: int = 0
    """How many it reads of the cell at a connection's other end."""
    constants: int = 0


class Phase(NamedTuple):
    """Operations `[first, end)`."""

    first: int
    end: int
    when: When
    meets: bool
    """Whether it reads what other strips wrote earlier in the block, and so must wait for them."""


class Job(NamedTuple):
    """One call of the machine, which runs steps `[start, stop)` for all samples."""

    # Threads count in the first three, with atomic additions.
    slices_taken: int
    slices_finished: int
    idle_threads: int
    address: int
    """The job's own."""
    chunk_start: int
    """The step that row 0 of the scan's buffers holds."""
    start: int
    stop: int
    backward: bool
    first_gradients: bool
    """Whether the weights' gradients hold no sums yet."""
    batch: int
    slices: int
    """How many parts the batch is cut into. A thread takes one part at a time."""
    strips: int
    """How many parts each group's cells are cut into. If there are several, there is one slice."""
    rounds: int
    """The counts through which the strips' threads meet."""
    longest_wait: int
    """The turns after which a thread that waits for a strip goes to sleep."""
    sleep: int
    """The function that sleeps for some microseconds, if there is one."""
    tile: int
    """How many samples of a slice run together."""
    block: int
    """How many steps have their addresses worked out together."""
    window: int
    """How many steps a tile runs before the next stage takes over: a block, or with strips a whole part of one."""
    buffers: int
    views: int
    """Each strip has its own, as it has its own operations."""
    view_count: int
    operations: int
    operation_count: int
    phases: int
    phase_count: int
    workspace: int
    workspace_bytes: int
    """Of each slice or strip."""
    most_rows: int
    most_events: int
    offers: int
    multiply: int
    """The function that does a part of a shared product."""
    give_way: int
    """The function that yields the core. Without it, no thread waits to help another."""


class Call(NamedTuple):
    """What the machine tells a link's routine. The rows to work on are listed in the workspace that follows it."""

    job: int
    offer: int
    """Where this slice offers parts of a product to idle threads."""
    rows: int
    samples: int
    """How many rows each step has."""
    sources: int
    strip: int
    first_cell: int
    cells: int
    """The target rows start at `first_cell`, and have this many cells: all, unless the routine `splits`."""
    element: int
    """Of the source rows."""
    weight: int
    weight_stride: int
    structure: int
    add: bool
    at_element: int
    """In the transpose of a link that is not linear, that of the forward source, whose rows `lists.spare` lists."""
    operation: int
    """The address of its record."""
    addresses: int
    """Where the addresses of its views are listed, for the tile's first sample at the present step."""
    strides: int
    """Likewise, the strides from one sample to the next."""
    # For a link with a spread, the rest describe the drive or its gradient, for `workspace.list_later_rows`.
    step: int
    """That of the first row."""
    ring: int
    time_stride: int


def record_type(record: Any) -> np.dtype:
    return np.dtype([(name, np.int64) for name in record._fields])


BUFFER, VIEW, OPERATION, PHASE, JOB, CALL = map(record_type, (BufferRecord, ViewRecord, Operation, Phase, Job, Call))
SLICES_FINISHED, IDLE_THREADS = (8 * Job._fields.index(name) for name in ("slices_finished", "idle_threads"))
"""The offsets of those counts within a job."""
