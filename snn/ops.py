"""Operations on signals: linear maps, pooling, and reductions over time."""

from typing import Any

from snn.dynamics.keywords import strict_keywords
from snn.errors import SnnError
from snn.graph.connectivity import AllToAll
from snn.graph.convolution import Pooling
from snn.graph.declarations import as_signal
from snn.graph.elements import Operation, Signal, SignalLike
from snn.graph.network import Network
from snn.graph.weights import Bounds
from snn.settings import flag, whole_number

__all__ = ["cumulative_sum", "linear", "pool", "reduce", "select_final"]


def locate(source: Any, name: str, role: str, *, over_time: bool = True) -> tuple[Network, Signal, str]:
    """The network that an element called `name` will join, its checked source, and how errors refer to it."""
    net = as_signal(source, f"{role} {name!r}").network
    if not isinstance(net, Network):
        raise SnnError(f"{role} {name!r}: the source belongs to a compiled graph, which cannot be extended")
    what = net.new(name, role)
    signal = net.own(source, what)
    if signal.signal_type == "mask" or (over_time and not signal.is_sequence):
        raise SnnError(f"{what}: expected a source shaped (time, batch, width); {signal.id} is {signal.shape}")
    return net, signal, what


def add(
    net: Network, name: str, kind: str, source: Signal, shape: tuple, unit: str | None = None, **more: Any
) -> Signal:
    """Declares an operation. Its unit is by default that of its source."""
    unit = unit or ("spike" if source.signal_type == "spikes" else source.unit)
    net.operations[name] = Operation(name, kind, source.id, shape, unit, network=net, **more)
    return net.operations[name].signal


@strict_keywords
def linear(
    source: SignalLike,
    *,
    size: int,
    name: str,
    trainable: bool = True,
    weight: Any = None,
    constraint: Bounds | None = None,
) -> Signal:
    """`source @ W`, with parameter `<name>.weight`. `weight` is as in `connect`, but is not divided by the fan-in.

    A source with several axes is flattened in C order.
    """
    net, signal, what = locate(source, name, "linear map", over_time=False)
    size = whole_number(size, f"the size of {what}")
    trainable = flag(trainable, f"trainable of {what}")
    connectivity = AllToAll(signal.width, size)
    weight_id = net.add_weight(name, connectivity, "1", weight, constraint, what, "direct", trainable=trainable)
    return add(net, name, "linear", signal, (*_leading_axes(signal), size), weight=weight_id)


@strict_keywords
def pool(source: SignalLike, *, size: Any, operation: str, name: str, stride: Any = None) -> Signal:
    """The "max", "sum" or "mean" of each window of a (channels, height, width) signal, channel by channel.

    `size` and `stride` are numbers, or (height, width). By default the windows lie side by side. As in PyTorch, rows
    and columns that fill no window are dropped.
    """
    net, signal, what = locate(source, name, "pool", over_time=False)
    pooling = Pooling.checked(operation, size, stride, what)
    shape = *_leading_axes(signal), *pooling.out_shape(signal.cell_shape, what)
    signal_type = "spikes" if operation == "max" and signal.signal_type == "spikes" else "continuous"
    return add(net, name, "pool", signal, shape, pooling=pooling, signal_type=signal_type)


def _leading_axes(signal: Signal) -> tuple[str, ...]:
    return ("time", "batch") if signal.is_sequence else ("batch",)


@strict_keywords
def reduce(
    source: SignalLike, *, operation: str, over: str, name: str, window: str = "full", mask: SignalLike | None = None
) -> Signal:
    """The "sum", "mean" or "max" over "time", of all steps or of those where `mask` is true."""
    net, signal, what = locate(source, name, "reduction")
    choices = (
        ("operation", operation, ("sum", "mean", "max")),
        ("over", over, ("time",)),
        ("window", window, ("full",)),
    )
    for keyword, value, allowed in choices:
        if value not in allowed:
            raise SnnError(f"{what}: {keyword} must be {' or '.join(map(repr, allowed))}, got {value!r}")
    valid = None if mask is None else net.own(mask, f"the mask of {what}")
    if valid and valid.signal_type != "mask":
        raise SnnError(
            f"the mask of {what}: expected a 'mask' input shaped (time, batch); "
            f"{valid.id} is {valid.signal_type}, shaped {valid.shape}"
        )
    return add(net, name, f"reduce_{operation}", signal, signal.shape[1:], mask=valid and valid.id)


@strict_keywords
def select_final(source: SignalLike, *, name: str) -> Signal:
    """The value at the last step."""
    net, signal, _ = locate(source, name, "operation")
    return add(net, name, "select_final", signal, signal.shape[1:])


@strict_keywords
def cumulative_sum(source: SignalLike, *, name: str) -> Signal:
    """The running sum over time."""
    net, signal, _ = locate(source, name, "operation")
    return add(net, name, "cumulative_sum", signal, signal.shape)
