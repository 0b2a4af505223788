"""Layers of cells, with or without recurrent connections."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from snn import kernels
from snn.dynamics import Delta, Direct, Neuron, Surrogate, Synapse
from snn.dynamics.keywords import refuse_unknown, strict_keywords
from snn.dynamics.probe import probe
from snn.errors import SnnError
from snn.graph.elements import Parameter
from snn.kernels.program import Tensors
from snn.model import transforms
from snn.model.arguments import listed
from snn.model.constraints import bounded
from snn.model.draw_marks import constant_draws, mark_state_dicts, projection_draws
from snn.model.draws import noise_seed, random_inputs
from snn.model.evaluation import effective
from snn.model.module import BackendError
from snn.model.names import SMOOTHING
from snn.model.parameters import draw
from snn.model.plan import Plan
from snn.model.resetting import check_is_state, reset_samples
from snn.model.state import State
from snn.nn.checks import check_sequence
from snn.nn.constants import Constants, public
from snn.nn.lowering import CELLS, INPUT, PROJECTION, Lowering, output_of
from snn.nn.rows import Rows
from snn.nn.state import as_start, check_state
from snn.settings import checked_seed, whole_number
from snn.storage import check_size
from snn.units import Quantity, ms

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
    _like: Tensor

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
        shape = tuple(whole_number(n, f"the shape of {what}") for n in listed(shape))
        check_size(f"the constants of {what}", 4 * math.prod(shape))
        seed = checked_seed(seed, f"the seed of {what}")
        synapse = synapse or (Delta() if "jump" in probe(cell).reads else Direct())
        self._constants = Constants(cell, synapse, shape, seed, what)
        self.cell, self.synapse = self._constants.cell, self._constants.synapse
        self.spiking, self.surrogate, self.dt, self.backend = spiking, surrogate, dt, backend
        self._lowerings: dict[Rows, Lowering] = {}
        self._drawn_constants = constant_draws(cell, "", shape, seed) | constant_draws(synapse, "synapse.", shape, seed)
        mark_state_dicts(self)
        self.register_buffer("_like", torch.zeros(()), persistent=False)  # follows .to(), even without parameters

        graph = self._first_lowering().graph
        signals = graph.populations[CELLS].signal_names
        self.output = ("spikes" if "spikes" in signals else "voltage") if output is None else output
        self._outputs = listed(self.output)
        if not self._outputs or not all(name in signals for name in self._outputs):
            raise SnnError(f"{what}(output=): expected one or more of {', '.join(signals)}, got {output!r}")
        self._declared: dict[str, Parameter] = {}
        """By the name of its attribute."""
        for parameter in graph.parameters.values():
            if parameter.is_constant or self._loop is not None:
                self._register(parameter)

    def _first_lowering(self) -> Lowering:
        """That of a single cell, which checks the declaration and finds its parameters before any input has come."""
        return self._lower(1, *self._constants.for_one_cell())

    def _lowering(self, rows: Rows) -> Lowering:
        if (lowering := self._lowerings.get(rows)) is None:
            with transforms.planning():
                lowering = self._lower(rows.width, *self._constants.for_row(rows))
            self._lowerings = dict([*self._lowerings.items(), (rows, lowering)][-_KEPT_LOWERINGS:])
        return lowering

    def _lower(self, width: int, cell: Neuron, synapse: Synapse) -> Lowering:
        with transforms.planning():
            return Lowering(width, cell, synapse, self.surrogate, self.dt, self.spiking, self._loop)

    def _register(self, parameter: Parameter) -> None:
        if parameter.id in self._constants.values:
            name = ("log_" if parameter.logarithmic else "") + public(parameter.id).replace(".", "_")
            start = torch.tensor(self._constants.values[parameter.id])
            start = (start.log() if parameter.logarithmic else start).to(torch.get_default_dtype())
        else:  # the loop's weight or delay. Like PyTorch's own layers, it draws from the global generator
            name = parameter.id.partition(".")[2]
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
        ids = {public(known): known for known in self._constants.values}
        if name not in ids:
            raise SnnError(f"{type(self).__name__}: expected one of the constants {list(ids)}, got {name!r}")
        dtype = torch.get_default_dtype()
        return self._values(dtype).get(ids[name], torch.tensor(self._constants.values[ids[name]], dtype=dtype))

    def forward(self, x: Tensor, state: Mapping[str, Tensor] | None = None, *, return_state: bool = False) -> Any:
        """The output at every step, shaped like `x` and in the same memory order.

        Args:
            state: An earlier call's, to continue it, or a dict of starting values such as `{"voltage": v}`.
            return_state: Return `(output, state)`. Each variable of the state is shaped (batch, ...).
        """
        try:
            return transforms.call(self, x, state, return_state)
        except kernels.KernelError as error:
            raise BackendError(f"{type(self).__name__}: {error}") from error

    def reset_state(self, state: State, samples: Tensor | Sequence[int]) -> State:
        """A copy of `state` in which some samples start afresh. `samples` is their indices, or a boolean for each."""
        first = {name: x[:1] for name, x in check_is_state(state).items()}
        x = next(iter(first.values()))[None]
        self._check(x)
        rows = self._rows(x, self._constants.aligned(tuple(x.shape[2:])), "reference")
        plan, _ = self._lowering(rows).program(self._outputs, fused=False)
        learned = self._learned(plan, rows, self._values(x.dtype), x.new_zeros(()))
        names, start = [*map(public, plan.program.groups[CELLS].states)], plan.start(CELLS, learned, x.device, x.dtype)
        check_state(replace(state, variables=first), names, self._signature(names), x, type(self).__name__)
        return reset_samples(state, {k: rows.unfold(y[None])[0] for k, y in zip(names, start, strict=True)}, samples)

    @cached_property
    def _draws(self) -> dict[str, str]:
        loop = {} if self._loop is None else projection_draws(self._first_lowering().graph, PROJECTION)
        return self._drawn_constants | loop

    def _reference_stand_in(self) -> Self:
        fresh = {"_lowerings": {}, "_declared": deepcopy(self._declared)}
        return transforms.stand_in(self, backend=transforms.reference_backend(self.backend), **fresh)

    def _signature(self, variables: list[str]) -> str:
        return f"{type(self).__name__} of {type(self.cell).__name__}: {', '.join(variables)}"

    def _learned(self, plan: Plan, rows: Rows, values: Tensors, zero: Tensor) -> Tensors:
        """The scan's learned constants, each as one number or a row."""
        shapes, names = self._constants.aligned(rows.shape), plan.program.groups[CELLS].learned
        values = values | {SMOOTHING: zero}  # a layer's learnable delays are never smoothed
        return {k: rows.spread(values[k].reshape(shapes[k])) if k in shapes else values[k] for k in names}

    def _values(self, dtype: torch.dtype) -> Tensors:
        """The parameters by id, as the equations use them."""
        return {p.id: effective(p, bounded(p, getattr(self, name)), dtype) for name, p in self._declared.items()}

    def _rows(self, x: Tensor, constants: Mapping[str, tuple[int, ...]], backend: str) -> Rows:
        # On a GPU every cell has its own thread, so shorter rows would gain nothing.
        return Rows.of(x, constants.values(), cut=backend == "cpu")

    def _check(self, x: Tensor) -> None:
        check_sequence(x, type(self).__name__)

    def _run(self, x: Tensor, state: Mapping[str, Tensor] | None, return_state: bool) -> Any:
        self._check(x)
        # State is never narrower than float32. The output has the input's type, which the next layer expects.
        what, result_type = type(self).__name__, x.dtype if x.is_floating_point() else self._like.dtype
        dtype = torch.promote_types(result_type, torch.float32)
        backend = kernels.choose_backend(self.backend, x.device, dtype)
        shapes = self._constants.aligned(tuple(x.shape[2:]))
        rows = self._rows(x, shapes, backend)
        plan, program = self._lowering(rows).program(self._outputs, fused=backend != "reference")
        group = program.groups[CELLS]

        values = self._values(dtype)
        for name, value in values.items():
            if value.device != x.device:
                raise SnnError(f"{what}: the input is on {x.device}, but the parameter {name!r} is on {value.device}")
        learned = self._learned(plan, rows, values, x.new_zeros((), dtype=dtype)) if group.learned else {}
        weights = {} if self._loop is None else plan.weights(values)

        names, start = [*map(public, group.states)], plan.start(CELLS, learned, x.device, dtype)
        signature = self._signature(names)
        if state is not None:
            check_state(state, names, signature, x, what)
            start = as_start(state, names, start, rows, x.shape[1])
        if values:  # a NaN threshold would only silence the cells, and a kernel never reads a silent cell's weights
            start = start + sum(value.detach().sum() for value in values.values()) * 0

        earlier = state if isinstance(state, State) else State({}, {}, 0, signature)
        first, seed = earlier.completed_steps, noise_seed(None, earlier) if plan.noisy else None
        folded = rows.fold(x)
        inputs: dict[Any, Any] = random_inputs(plan.graph, plan.noisy, (), seed, first, len(x), folded.shape[1])
        inputs[INPUT] = folded
        result = kernels.scan(program, inputs, weights, learned, {CELLS: start}, earlier.history, backend=backend)

        outputs = [rows.unfold(result.recorded[output_of(name)]).to(result_type) for name in self._outputs]
        output = outputs[0] if isinstance(self.output, str) else tuple(outputs)
        if not return_state:
            return output
        variables = {name: rows.unfold(y[None])[0] for name, y in zip(names, result.state[CELLS], strict=True)}
        return output, State(variables, result.history, first + len(x), signature, seed)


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
        super().__init__(cell, keywords.pop("shape", self.size), **keywords)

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
