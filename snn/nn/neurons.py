"""Layers of cells, with or without recurrent connections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from snn import kernels
from snn.dynamics import Delta, Direct, Neuron, Surrogate, Synapse
from snn.dynamics.constants import aligned
from snn.dynamics.keywords import refuse_unknown, strict_keywords
from snn.dynamics.probe import probe
from snn.errors import SnnError
from snn.graph.elements import Parameter
from snn.kernels.program import Tensors
from snn.model.constraints import bounded
from snn.model.draws import noise_seed, random_inputs
from snn.model.evaluation import effective
from snn.model.module import BackendError
from snn.model.names import SMOOTHING
from snn.model.parameters import draw
from snn.model.state import State
from snn.nn.checks import check_sequence
from snn.nn.lowering import CELLS, INPUT, PROJECTION, Lowering
from snn.nn.rows import Rows
from snn.settings import checked_seed, derive_seed, whole_number
from snn.storage import check_size
from snn.units import Quantity, ms

M = TypeVar("M", Neuron, Synapse)

_KEPT_LOWERINGS = 8  # each holds its traced step and its last tape
_LOOP_KEYWORDS = ["weight", "connectivity", "constraint", "delay", "mask", "p", "allow_autapses"]


class Neurons(nn.Module):
    """One cell for each element of a (time, batch, ...) input, which is added to its voltage at each step.

    >>> layer = Neurons(snn.Leaky(beta=0.9))
    >>> spikes = layer(torch.rand(20, 8, 12, 30, 30))

    Args:
        cell: Any neuron. The axes of an array of constants line up with the first axes after time and batch.
        shape: The shape for learnable and drawn constants that are given as one value: `(channels,)` for one a channel,
            or the input's for one a cell. By default all cells share one.
        synapse: What the input passes through. By default it is a voltage jump, or a current if the cell takes no jump.
        output: The signal to return, or a tuple of them. By default the spikes, or the voltage of cells without any.
        spiking: If false, the cells never fire or reset.
        surrogate: The derivative of a spike. By default the cell's.
        dt: The time step, for constants that have units.
        seed: For constants that are drawn.
        backend: "cpu", "triton", "reference", or "auto" for the fastest that fits the input's device and float type.
    """

    _loop: Mapping[str, Any] | None = None

    @strict_keywords
    def __init__(
        self,
        cell: Neuron,
        shape: int | Sequence[int] = (),
        *,
        synapse: Synapse | None = None,
        output: str | Sequence[str] | None = None,
        spiking: bool = True,
        surrogate: Surrogate | None = None,
        dt: Quantity = 1 * ms,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        what = type(self).__name__
        if not isinstance(cell, Neuron):
            raise SnnError(f"{what}: expected a neuron, such as snn.Leaky(beta=0.9), got {cell!r}")
        if not isinstance(synapse, Synapse | None):
            raise SnnError(f"{what}: expected a synapse, such as snn.ExponentialCurrent(), got {synapse!r}")
        if not isinstance(surrogate, Surrogate | None):
            raise SnnError(f"{what}: expected a surrogate, such as snn.FastSigmoid(), got {surrogate!r}")
        if backend not in kernels.BACKENDS:
            raise SnnError(f"{what}: backend must be one of {', '.join(kernels.BACKENDS)}, got {backend!r}")
        shape = tuple(whole_number(n, f"the shape of {what}") for n in (shape if np.iterable(shape) else [shape]))  # type: ignore[union-attr]
        check_size(f"the constants of {what}", 4 * math.prod(shape))
        seed = checked_seed(seed, f"the seed of {what}")
        synapse = synapse or (Delta() if "jump" in probe(cell).reads else Direct())
        self.cell = _with_shape(cell, shape, derive_seed(seed, CELLS), what)
        self.synapse = _with_shape(synapse, shape, derive_seed(seed, PROJECTION), what)
        self.spiking, self.surrogate, self.dt, self.backend = spiking, surrogate, dt, backend
        self._lowerings: dict[Rows, Lowering] = {}
        self._arrays = {
            f"{owner}.{name}": model.value(name).shape
            for owner, model in self._models.items()
            for name in model.rules
            if model.value(name).ndim
        }
        """The shape of each constant that is an array, by id."""

        graph = self._first_lowering().graph
        signals = graph.populations[CELLS].signal_names
        self.output = ("spikes" if "spikes" in signals else "voltage") if output is None else output
        self._outputs = tuple(self.output) if isinstance(self.output, list | tuple) else (self.output,)
        if not self._outputs or not all(name in signals for name in self._outputs):
            raise SnnError(f"{what}(output=): expected one or more of {', '.join(signals)}, got {output!r}")
        self._declared: dict[str, Parameter] = {}
        """By the name of its attribute."""
        for parameter in graph.parameters.values():
            if parameter.is_constant or self._loop is not None:
                self._register(parameter)

    @property
    def _models(self) -> dict[str, Any]:
        return {CELLS: self.cell, PROJECTION: self.synapse}

    def _first_lowering(self) -> Lowering:
        """That of a single cell, which checks the declaration and finds its parameters before any input has come."""
        return self._lower(1, lambda name, values: values.flat[0])

    def _lower(self, width: int, as_row: Any) -> Lowering:
        """`as_row(id, values)` gives an array of constants as one number, or as a value for each of `width` cells."""
        cell, synapse = (
            model.with_numbers(
                {k: as_row(f"{owner}.{k}", model.value(k)) for k in model.rules if f"{owner}.{k}" in self._arrays}
            )
            for owner, model in self._models.items()
        )
        with torch.inference_mode(False), torch.device("cpu"):
            return Lowering(width, cell, synapse, self.surrogate, self.dt, self.spiking, self._loop)

    def _register(self, parameter: Parameter) -> None:
        owner, _, keyword = parameter.id.partition(".")
        name = keyword
        if keyword in self._models[owner].rules:
            start = torch.tensor(self._models[owner].value(keyword))
            start = (start.log() if parameter.logarithmic else start).to(torch.get_default_dtype())
            name = ("log_" if parameter.logarithmic else "") + _public(parameter.id).replace(".", "_")
        else:  # like PyTorch's own layers, it draws from the global generator
            start = draw(parameter, int(torch.randint(2**62, (), device="cpu")))
        if hasattr(self, name):
            raise SnnError(
                f"{type(self).__name__}: a learnable constant cannot be called {name!r}; a layer has its own"
            )
        self.register_parameter(name, nn.Parameter(start, parameter.trainable))
        self._declared[name] = parameter

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle traces its step again."""
        return super().__getstate__() | {"_lowerings": {}}

    def extra_repr(self) -> str:
        synapse = "" if self.synapse == Delta() else f", synapse={self.synapse!r}"
        return f"{self.cell!r}{synapse}" + ("" if self.output == "spikes" else f", output={self.output!r}")

    def constant(self, name: str) -> Tensor:
        """The present value of a constant, such as "tau_mem" or "synapse.tau", in its declared unit."""
        known = {_public(f"{owner}.{k}"): (owner, k) for owner, model in self._models.items() for k in model.rules}
        if name not in known:
            raise SnnError(f"{type(self).__name__}: expected one of the constants {list(known)}, got {name!r}")
        owner, keyword = known[name]
        learned = self._values(torch.get_default_dtype())
        return learned.get(f"{owner}.{keyword}", torch.tensor(self._models[owner].value(keyword).tolist()))

    def forward(self, x: Tensor, state: Mapping[str, Tensor] | None = None, *, return_state: bool = False) -> Any:
        """The output at every step, shaped like `x` and in the same memory order.

        Args:
            state: An earlier call's, to continue it, or a dict of starting values such as `{"voltage": v}`.
            return_state: Return `(output, state)`. Each variable of the state is shaped (batch, ...).
        """
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        try:
            return run(x, state, return_state)
        except kernels.KernelError as error:
            raise BackendError(f"{type(self).__name__}: {error}") from error

    def _values(self, dtype: torch.dtype) -> Tensors:
        """The parameters by id, as the equations use them."""
        return {p.id: effective(p, bounded(p, getattr(self, name)), dtype) for name, p in self._declared.items()}

    def _rows(self, x: Tensor, constants: Mapping[str, tuple[int, ...]], backend: str) -> Rows:
        # On a GPU every cell has its own thread, so shorter rows would gain nothing.
        return Rows.of(x, constants.values(), cut=backend == "cpu")

    def _aligned(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape in which each array of constants broadcasts over cells of this shape."""
        what = type(self).__name__
        try:
            return {name: aligned(own, shape, f"{what}: {_public(name)}") for name, own in self._arrays.items()}
        except SnnError as error:
            raise SnnError(f"{error}. The cells are the axes of the input after (time, batch)") from None

    def _lowering(self, rows: Rows) -> Lowering:
        if (lowering := self._lowerings.get(rows)) is None:
            shapes = self._aligned(rows.shape)
            lowering = self._lower(
                rows.width, lambda name, values: rows.spread(torch.from_numpy(values.reshape(shapes[name]))).numpy()
            )
            self._lowerings = dict([*self._lowerings.items(), (rows, lowering)][-_KEPT_LOWERINGS:])
        return lowering

    def _check(self, x: Tensor) -> None:
        check_sequence(x, type(self).__name__)

    def _run(self, x: Tensor, state: Mapping[str, Tensor] | None, return_state: bool) -> Any:
        self._check(x)
        # State is never narrower than float32. The output has the input's type, which the next layer expects.
        result_type = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        dtype = torch.promote_types(result_type, torch.float32)
        backend = kernels.choose_backend(self.backend, x.device, dtype)
        shapes = self._aligned(tuple(x.shape[2:]))
        rows = self._rows(x, shapes, backend)
        lowering = self._lowering(rows)
        plan, program = lowering.program(self._outputs, fused=backend != "reference")
        group, inputs = program.groups[CELLS], {INPUT: rows.fold(x)}

        values = self._values(dtype)
        for name, value in values.items():
            if value.device != x.device:
                raise SnnError(f"{type(self).__name__}: the input is on {x.device}, but {name!r} is on {value.device}")
        if SMOOTHING in group.learned:  # a layer's learnable delays are never smoothed
            values[SMOOTHING] = x.new_zeros((), dtype=dtype)
        learned = {k: rows.spread(values[k].reshape(shapes[k])) if k in shapes else values[k] for k in group.learned}
        weights = {} if self._loop is None else plan.weights(values)
        start = plan.start(CELLS, learned, x.device, dtype)
        names, history = [_public(str(name)) for name in group.states], {}
        if state is not None:
            start = self._given_start(state, names, start, x, rows)
            history = dict(state.history) if isinstance(state, State) else {}
        if values:  # a NaN threshold would only silence the cells, and a kernel never reads a silent cell's weights
            start = start + sum(value.detach().sum() for value in values.values()) * 0

        earlier = state if isinstance(state, State) else None
        first, seed = (earlier.completed_steps, earlier.noise_seed) if earlier else (0, None)
        if plan.noisy:
            seed = noise_seed(None, earlier)
            inputs |= random_inputs(lowering.graph, plan.noisy, (), seed, first, *inputs[INPUT].shape[:2])  # type: ignore[arg-type]
        result = kernels.scan(program, inputs, weights, learned, {CELLS: start}, history, backend=backend)

        by_name = {
            name: rows.unfold(y).to(result_type)
            for name, y in zip(dict.fromkeys(self._outputs), result.recorded.values(), strict=True)
        }
        output = by_name[self.output] if isinstance(self.output, str) else tuple(by_name[k] for k in self._outputs)
        if not return_state:
            return output
        variables = {name: rows.unfold(y[None])[0] for name, y in zip(names, result.state[CELLS], strict=True)}
        return output, State(variables, result.history, first + len(x), self._signature(names), seed)

    def _signature(self, names: Sequence[str]) -> str:
        return f"{type(self).__name__} of {type(self.cell).__name__}: {', '.join(names)}"

    def _given_start(self, state: Any, names: Sequence[str], default: Tensor, x: Tensor, rows: Rows) -> Tensor:
        """A caller's state as (variables, rows, width). A plain dict may leave variables at their `default`."""
        what, shape = f"the state of {type(self).__name__}", tuple(x.shape[1:])
        if not isinstance(state, Mapping):
            raise SnnError(
                f"{what}: expected an earlier call's state, or a dict of {names}, got {type(state).__name__}"
            )
        if isinstance(state, State) and state.signature != self._signature(names):
            raise SnnError(f"{what}: expected that of a {self._signature(names)}; got that of a {state.signature}")
        for name, value in state.items():
            if name not in names:
                raise SnnError(f"{what}: expected the variables {names}, got {name!r}")
            if not isinstance(value, Tensor) or value.shape != shape or value.device != x.device:
                got = f"{tuple(value.shape)} on {value.device}" if isinstance(value, Tensor) else type(value).__name__
                raise SnnError(f"{what}: expected {name!r} with shape {shape} on {x.device}, got {got}")
        count = math.prod(shape) // rows.width
        return torch.stack(
            [
                rows.fold(state[name][None])[0].to(default.dtype) if name in state else row.expand(count, -1)
                for name, row in zip(names, default, strict=True)
            ]
        )


class Recurrent(Neurons):
    """`size` cells that also get each other's spikes a step later, through `weight`, which is [source, target].

    >>> layer = Recurrent(128, snn.AdLIF())
    >>> spikes = layer(torch.rand(100, 8, 128))

    It takes the keywords of `Neurons`, but a learnable constant has a value for each cell unless `shape=()`. The loop
    takes `weight`, `connectivity`, `constraint`, `delay`, `mask`, `p` and `allow_autapses`, as `Network.connect` does.
    """

    def __init__(self, size: int, cell: Neuron, **keywords: Any) -> None:
        own = ["shape", "synapse", "output", "surrogate", "dt", "seed", "backend"]
        refuse_unknown(keywords, own + _LOOP_KEYWORDS, "Recurrent")
        self.size = whole_number(size, "the size of Recurrent")
        self._loop = {k: keywords.pop(k) for k in _LOOP_KEYWORDS if k in keywords} | {"seed": keywords.get("seed", 0)}
        super().__init__(cell, **{"shape": self.size} | keywords)

    def extra_repr(self) -> str:
        return f"{self.size}, {super().extra_repr()}"

    def _first_lowering(self) -> Lowering:
        return self._lowering(self._whole)

    @property
    def _whole(self) -> Rows:
        return Rows((self.size,), (0,), self.size)

    def _rows(self, x: Tensor, constants: Mapping[str, tuple[int, ...]], backend: str) -> Rows:
        return self._whole

    def _check(self, x: Tensor) -> None:
        check_sequence(x, "Recurrent", (self.size,))


def _public(name: str) -> str:
    """A constant's or a state variable's id as a user sees it: "voltage", or "synapse.current"."""
    owner, _, keyword = name.partition(".")
    return keyword if owner == CELLS else f"synapse.{keyword}"


def _with_shape(model: M, shape: tuple[int, ...], seed: int, what: str) -> M:
    """The model with its drawn constants drawn, and those and its single learnable values as arrays of this shape."""
    if model.drawn and not shape:
        raise SnnError(f"{what}: {model.drawn[0]} is drawn, so give shape=, the shape of the values to draw")
    drawn = model.drawn_for(math.prod(shape), seed, what)
    single = (name for name in model.learnable if not model.value(name).ndim)
    numbers = {name: np.broadcast_to(model.value(name), shape) for name in single}
    return drawn.with_numbers(numbers | {name: drawn.value(name).reshape(shape) for name in model.drawn})
