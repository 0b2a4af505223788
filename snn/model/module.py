"""A bundle as a `torch.nn.Module`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TextIO

import torch
from torch import Tensor, nn

from snn import kernels
from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.elements import Connections
from snn.graph.report import headline
from snn.kernels.capture import CapturedCalls
from snn.kernels.links.poisson import KEY_BYTES
from snn.model import reparametrized
from snn.model.arguments import check_state, checked_inputs, checked_mask, ids, listed, valid_steps
from snn.model.constraints import bounded, clamp_
from snn.model.draws import Keys, noise_seed, random_inputs
from snn.model.evaluation import Evaluation, effective
from snn.model.interventions import AddPoissonSpikes, Intervention, ScaleProjection, check_intervention
from snn.model.names import CLOCK, COUNT_MASK, KEYS
from snn.model.parameters import attribute, checked_weights, draw
from snn.model.plan import Plan
from snn.model.planner import Planner, Wishes, shared_planner
from snn.model.spike_times import SpikeTimes
from snn.model.state import State, signature
from snn.settings import checked_seed, whole_number


class BackendError(SnnError, kernels.KernelError):
    """A backend cannot run this model."""


@dataclass(frozen=True, eq=False)
class Run:
    """What a call returns. Gradients flow from all of it."""

    outputs: dict[str, Tensor]
    recordings: dict[str, Tensor]
    state: State
    counts: dict[str, Tensor]
    """Each cell's number of spikes, shaped (batch, size), for the populations in `count`."""
    spike_times: dict[str, SpikeTimes] = field(default_factory=dict)
    """For the populations in `spike_times`. They carry no gradient."""


class _Captured(dict[Wishes, tuple[Plan, CapturedCalls]]):
    """A model's captured calls. They are bound to its memory, so a copy or a pickle of it has none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Captured, ()


class Model(nn.Module):
    """Runs a compiled network. It keeps no state between calls.

    Args:
        seed: For the starting weights. Global generators are left alone.
        backend: "cpu", "triton", "reference", or "auto" for the fastest that fits the device and float type.
        surrogate: The derivative of a spike. By default the recipe's, or one scaled to each population.
        memory_budget: Bytes to keep for the backward pass. Past it, parts of the run are computed again.
    """

    def __init__(
        self,
        bundle: Bundle,
        seed: int = 0,
        backend: str = "auto",
        surrogate: Surrogate | None = None,
        memory_budget: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(bundle, Bundle):
            raise SnnError(f"Model: expected a bundle from snn.compile or snn.load_bundle, got {type(bundle).__name__}")
        if backend not in kernels.BACKENDS:
            raise SnnError(f"Model: backend must be one of {', '.join(kernels.BACKENDS)}, got {backend!r}")
        if not isinstance(surrogate, Surrogate | None):
            raise SnnError(f"Model: expected a surrogate, such as snn.FastSigmoid(), got {surrogate!r}")
        seed = checked_seed(seed, "Model(seed=)")
        if memory_budget is not None:
            whole = isinstance(memory_budget, float) and memory_budget % 1 == 0  # such as 1e9
            memory_budget = whole_number(int(memory_budget) if whole else memory_budget, "Model(memory_budget=)")
        graph = bundle.graph
        self.bundle, self.seed, self.memory_budget = bundle, seed, memory_budget
        self._requested = backend
        self._signature = signature(graph)
        self._planner = Planner(bundle, surrogate)
        self._captured = _Captured()
        self._keys = {name: attribute(name) for name in graph.parameters}
        self.register_buffer("_like", torch.zeros(()), persistent=False)  # follows .to(), with or without parameters
        for name, parameter in graph.parameters.items():
            self.register_parameter(self._keys[name], nn.Parameter(draw(parameter, seed), parameter.trainable))

    @classmethod
    def short_lived(cls, bundle: Bundle, seed: int, backend: str) -> Self:
        """A model that shares what it traces with the other such models of its bundle, as each simulation's does."""
        model = cls(bundle, seed, backend)
        model._planner = shared_planner(bundle)
        return model

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._captured.clear()  # they hold the old weights
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.bundle.graph.name!r}: {headline(self.bundle.graph)}, backend={self._requested!r}"

    @property
    def surrogate(self) -> Surrogate | None:
        """The surrogate in use, or None where each population has its default."""
        return self._planner.surrogate

    @property
    def backend(self) -> str:
        """The backend that runs the model, on its present device and in its present float type."""
        like = self._working()
        try:
            return kernels.choose_backend(self._requested, like.device, like.dtype)
        except kernels.KernelError as error:
            raise BackendError(str(error)) from None

    def parameter(self, parameter_id: str) -> nn.Parameter:
        """A weight, as [source, target] or (connections,), or a learnable constant: a positive one as its logarithm."""
        parameter_id = getattr(parameter_id, "id", parameter_id)
        if parameter_id not in self._keys:
            raise SnnError(f"expected one of the parameters {list(self._keys)}, got {parameter_id!r}")
        return reparametrized.read(self, self._keys[parameter_id])  # type: ignore[return-value]

    def connections(self, projection_id: str) -> Connections:
        """A projection's sources, targets and delays, in the order of its weight."""
        return self.bundle.graph.connections(projection_id)

    def constant(self, name: str) -> Tensor:
        """A neuron's or synapse's constant, such as "h.tau_mem", in its declared unit."""
        graph = self.bundle.graph
        if name in graph.parameters and graph.parameters[name].is_constant:
            return effective(graph.parameters[name], self._bounded(name), self._working().dtype)
        owner, _, keyword = name.rpartition(".")
        models: dict[str, Any] = {p.id: p.neuron for p in graph.populations.values()}
        models |= {k.id: k.synapse for k in graph.projections.values()}
        if owner not in models or keyword not in models[owner].rules:
            raise SnnError(f"there is no constant {name!r}; expected '<population or projection>.<keyword>'")
        return torch.tensor(models[owner].value(keyword)).to(self._working())

    def weights(self) -> dict[str, Tensor]:
        """A detached copy of every parameter, by id, as a call would use it: within its bounds."""
        return {name: self._bounded(name).detach().clone() for name in self._keys}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets every parameter from what `weights()` returned. On an error, none is changed."""
        values = checked_weights(self.bundle.graph, weights)
        computed = not all(isinstance(self.parameter(name), nn.Parameter) for name in self._keys)
        before = [(stored, stored.clone()) for stored in self.parameters()] if computed else []
        for name, value in values.items():
            if not reparametrized.write(self, self._keys[name], value):
                for stored, old in before:
                    stored.copy_(old)
                raise SnnError(
                    f"parameter {name!r}: its parametrisation cannot give these values; if it lacks a right_inverse, "
                    "add one, or load the weights before you register it"
                )

    def constrain_(self) -> None:
        """Clamps the stored parameters, as every step of a `torch.optim` optimiser does, for a loop without one."""
        for name, parameter in self.bundle.graph.parameters.items():
            if isinstance(stored := self._unpruned(name)[0], nn.Parameter):
                clamp_(parameter, stored)

    def _unpruned(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A parameter before any mask of `prune`, and that mask."""
        key = self._keys[name]
        mask = reparametrized.pruning_mask(self, key)
        return reparametrized.read(self, key if mask is None else f"{key}_orig"), mask

    def _bounded(self, name: str) -> Tensor:
        """A parameter as a call uses it. Pruning goes last, so that its zeros stay even if zero is out of bounds."""
        value, mask = self._unpruned(name)
        value = bounded(self.bundle.graph.parameters[name], value)
        return value if mask is None else value * mask

    def forward(
        self,
        inputs: Mapping[str, Tensor | kernels.Stream],
        state: State | None = None,
        *,
        record: str | Iterable[str] = "observables",
        count: Iterable[str] = (),
        count_mask: Tensor | None = None,
        seed: int | None = None,
        interventions: Sequence[Intervention] = (),
        steps: int | None = None,
        batch: int | None = None,
        spike_times: Iterable[str] = (),
        progress: Callable[[int], None] | None = None,
    ) -> Run:
        """Runs the network for as many steps as the inputs have.

        Args:
            inputs: By name: (time, batch, width) in any number type, or a (time, batch) mask.
            state: An earlier run's, to continue it. Sums over time start again.
            record: "none", "observables", "full", or a list of observable names and signal ids.
            count: Populations whose spikes to count without recording them.
            count_mask: (time, batch), true at the steps to count. By default, all.
            seed: For membrane noise and Poisson backgrounds. By default that of `state`, or else a new one from
                PyTorch's global generator.
            steps: The length of the run, for a network without inputs. `batch` is then 1 by default.
            spike_times: Populations whose spikes to return as events, in memory that follows their number.
            progress: Called now and then with the number of steps that are done.
        """
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        try:
            return run(
                inputs, state, record, count, count_mask, seed, interventions, steps, batch, spike_times, progress
            )
        except kernels.KernelError as error:
            raise BackendError(str(error)) from error

    def explain(self, steps: int = 1000, batch: int = 32, file: TextIO | None = None) -> None:
        """Prints how a call of this size will run.

        That is its stages, each link's kind and algorithms, the GPU scheme, its memory and its generated source.
        """
        from snn.kernels.explain import explain  # only now, since it imports Numba

        steps, batch = whole_number(steps, "explain(steps=)"), whole_number(batch, "explain(batch=)")
        graph, backend, device = self.bundle.graph, self.backend, self._working().device
        plan = self._planner.plan(Wishes(), fused=backend != "reference")
        lines = [f"{graph.name!r} on {device}, backend {backend!r}: {steps:,} steps, batch of {batch:,}"]
        if plan.program.groups:
            with torch.enable_grad():
                values: dict[str, Tensor] = {name: self.parameter(name) for name in self._keys}
            learned = {name: value for name, value in values.items() if graph.parameters[name].is_constant}
            options: Any = {"device": device, "backend": backend, "memory_budget": self.memory_budget}
            lines += explain(plan.program, plan.weights(values), learned, steps=steps, batch=batch, **options)
        if afterwards := [name for name in graph.operations if name not in plan.program.groups]:
            lines += ["", f"After the time loop, in PyTorch: {', '.join(afterwards)}"]
        print(*lines, sep="\n", file=file)

    def _working(self) -> Tensor:
        """A tensor with the device and float type of a run. State is never narrower than float32."""
        like: Any = self._like
        return like if like.itemsize >= 4 else like.float()

    def _run(
        self,
        inputs: Any,
        state: State | None,
        record: Any,
        count: Any,
        count_mask: Tensor | None,
        seed: int | None,
        interventions: Any,
        steps: int | None,
        batch: int | None,
        spike_times: Any,
        progress: Callable[[int], None] | None,
    ) -> Run:
        count, interventions = ids(count, "count"), listed(interventions)
        record = record if isinstance(record, str) else ids(record, "record")
        seed = None if seed is None else checked_seed(seed, "seed")
        graph, like = self.bundle.graph, self._working()
        backend = kernels.choose_backend(self._requested, like.device, like.dtype)
        sources, steps, batch = checked_inputs(graph, inputs, like, steps, batch)
        for change in interventions:
            check_intervention(graph, change)
        edits = [change for change in interventions if not isinstance(change, ScaleProjection)]
        scales = tuple([change for change in interventions if isinstance(change, ScaleProjection)])
        if count and count_mask is not None:
            sources[COUNT_MASK] = checked_mask("count_mask", count_mask, (steps, batch), like)
        added = tuple([(edit.population_id, isinstance(edit, AddPoissonSpikes)) for edit in edits])
        no_grad = self._planner.has_custom_steps and not torch.is_grad_enabled()
        wishes = Wishes(
            record, count, COUNT_MASK in sources, added, no_grad, tuple(dict.fromkeys(ids(spike_times, "spike_times")))
        )
        plan = self._planner.plan(wishes, fused=backend != "reference")
        kept = valid_steps(graph, sources, steps, like.dtype)
        if state is not None:
            check_state(state, self._signature, plan.program, batch, like)
        plan.size_limit.check(steps, batch, gradients=torch.is_grad_enabled())

        first, stream = (0, None) if state is None else (state.completed_steps, state.noise_seed)
        if plan.noisy or KEYS in plan.program.inputs or any(edit.seed is None for edit in edits):
            stream = noise_seed(seed, state)
        sources |= random_inputs(graph, plan.noisy, edits, stream, first, steps, batch)
        if KEYS in plan.program.inputs:
            sources[KEYS] = Keys((steps, batch, KEY_BYTES), first, f"background {stream}")
        for name in self._planner.stopped & sources.keys():
            sources[name] = x.detach() if isinstance(x := sources[name], Tensor) else x
        if CLOCK in plan.program.inputs:
            sources[CLOCK] = like.expand(steps, batch, 1)

        if wishes not in self._captured or self._captured[wishes][0] is not plan:
            self._captured[wishes] = plan, CapturedCalls()
        evaluation = Evaluation(
            plan, steps, batch, scales, backend, self.memory_budget, like.device, like.dtype, progress
        )
        parameters = {name: self._bounded(name) for name in self._keys}
        past = ({}, {}) if state is None else (dict(state.variables), dict(state.history))
        outputs, recordings, counts, events, variables, history = evaluation.run(
            self._captured[wishes][1], sources, kept, parameters, *past
        )
        spikes = {}
        for name in wishes.spike_times:
            at, samples, cells = events[f"{name}.spikes"]
            spikes[name] = SpikeTimes(
                at, samples, cells, graph.dt_ms, graph.populations[name].size, batch, first, steps
            )
        state = State(variables, history, first + steps, self._signature, stream)
        return Run(outputs, recordings, state, counts, spikes)
