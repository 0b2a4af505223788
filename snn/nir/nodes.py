"""Reads a NIR node's fields, with checks, and finds the shape that each node emits."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from snn.errors import SnnError
from snn.storage import check_size

CELLS = ("LIF", "CubaLIF", "IF", "LI", "CubaLI", "I")
POOLS = {"SumPool2d": "sum", "AvgPool2d": "mean"}
"""Each kind of node, with its `operation` in `ops.pool`."""
WINDOWED = ("Conv2d", *POOLS)

Shape = tuple[int, ...]
"""(channels, height, width) for feature maps, and (width,) for anything else."""
Pair = tuple[int, int]


class Window(NamedTuple):
    """How a convolution or a pooling node slides over its input."""

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    shape: Shape
    """Of the result."""
    trainable: bool
    """Pooling has a fixed kernel."""


@dataclass(frozen=True)
class Node:
    """A NIR node, named by its path through any subgraphs."""

    name: str
    kind: str
    content: Any

    def __str__(self) -> str:
        return f"NIR node {self.name!r} ({self.kind})"

    def array(self, key: str) -> np.ndarray:
        value = getattr(self.content, key)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
            raise SnnError(f"{self}: expected finite numbers in {key}")
        return array.astype(np.float64)

    def row(self, key: str, shape: Shape) -> np.ndarray:
        """One value for each element of `shape`, flattened. Feature maps may also have one for each channel."""
        values, width = self.array(key), math.prod(shape)
        if len(shape) == 3 and values.shape == (shape[0], 1, 1):
            return values.repeat(width // shape[0])
        if values.size not in (1, width):
            raise SnnError(f"{self}: {key} has {values.size} values, but {width} channels arrive")
        return np.broadcast_to(values.ravel(), width)

    def pair(self, key: str, least: int = 1) -> Pair:
        """Whole numbers for the height and the width."""
        values = self.array(key).ravel()
        if values.size > 2 or (values % 1).any() or not least <= values.min() <= values.max() < 2**31:
            raise SnnError(f"{self}: expected one or two whole numbers from {least} in {key}, got {values.tolist()}")
        return int(values[0]), int(values[-1])

    def window(self, arriving: Shape) -> Window:
        """The window of a convolution or a pooling node, which must fit the maps that arrive."""
        if len(arriving) != 3:
            raise SnnError(f"{self} takes maps shaped (channels, height, width), but the shape {arriving} arrives")
        if self.kind in POOLS:
            channels, size, dilation, groups = arriving[0], self.pair("kernel_size"), (1, 1), arriving[0]
        else:
            kernel, dilation, groups = self.array("weight").shape, self.pair("dilation"), self.pair("groups")[0]
            if len(kernel) != 4 or kernel[0] % groups or kernel[1] * groups != arriving[0]:
                raise SnnError(
                    f"{self}: expected a weight shaped (out, in / groups, height, width) for {arriving[0]} input "
                    f"channels and groups={groups}, got {kernel}"
                )
            channels, size = kernel[0], (kernel[2], kernel[3])
        stride, span = self.pair("stride"), np.multiply(dilation, np.subtract(size, 1)) + 1
        padding = self._padding(span, stride)
        room = np.add(arriving[1:], np.multiply(2, padding)) - span
        if room.min() < 0:
            raise SnnError(f"{self}: a window of {span.tolist()} does not fit {arriving} with padding {padding}")
        shape = channels, *(room // stride + 1).tolist()
        return Window(size, stride, padding, dilation, groups, shape, trainable=self.kind not in POOLS)

    def _padding(self, span: np.ndarray, stride: Pair) -> Pair:
        word = self.content.padding
        if not isinstance(word, str):
            return self.pair("padding", least=0)
        if word == "valid":
            return 0, 0
        if word != "same" or stride != (1, 1) or not (span % 2).all():
            raise SnnError(f"{self}: padding {word!r} cannot be imported; 'same' needs stride 1 and an odd window")
        return int(span[0]) // 2, int(span[1]) // 2


def follow_shapes(nodes: dict[str, Node], links: nx.DiGraph) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The shapes that each node takes and emits.

    They follow the edges from the inputs, because older exporters give a layer's cells one value for all. Only a graph
    with convolution or pooling has feature maps.
    """
    has_maps = any(node.kind in WINDOWED for node in nodes.values())
    emitted = {name: _input_shape(node, has_maps) for name, node in nodes.items() if node.kind == "Input"}
    taken: dict[str, Shape] = {}
    for source, target in nx.edge_bfs(links, list(emitted)):
        node, arriving = nodes[target], emitted[source]
        if target not in emitted:
            taken[target], emitted[target] = _shapes_of(node, arriving)
            check_size(str(node), 8 * math.prod(emitted[target]))
        expected, width = math.prod(taken[target]), math.prod(arriving)
        if width != expected:
            raise SnnError(f"{node} takes {expected} channels, but {source!r} emits {width}")
        if len(arriving) == len(taken[target]) and arriving != taken[target]:
            raise SnnError(f"{node} takes the shape {taken[target]}, but {source!r} emits {arriving}")
    for name in nodes.keys() - emitted.keys():
        raise SnnError(f"no input reaches {nodes[name]}")
    return taken, emitted


def _input_shape(node: Node, has_maps: bool) -> Shape:
    declared = node.content.input_type["input"]
    if declared is None or np.min(declared, initial=1) < 1:
        raise SnnError(f"{node}: expected a shape of positive sizes, got {declared}")
    shape = tuple(int(size) for size in np.ravel(declared))
    width = math.prod(shape)
    check_size(str(node), 8 * width)
    # Some exporters leave a batch of one in front of the maps.
    return shape[-3:] if has_maps and len(shape) >= 3 and math.prod(shape[-3:]) == width else (width,)


def _shapes_of(node: Node, arriving: Shape) -> tuple[Shape, Shape]:
    """What a node takes and emits, given the first shape that reaches it."""
    if node.kind in ("Linear", "Affine"):
        shape = np.shape(node.content.weight)
        if len(shape) != 2:
            raise SnnError(f"{node}: expected a two-dimensional weight, got shape {shape}")
        return (shape[1],), (shape[0],)
    if node.kind in WINDOWED:
        return arriving, node.window(arriving).shape
    return arriving, (math.prod(arriving),) if node.kind == "Flatten" else arriving
