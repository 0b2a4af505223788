"""A bundle as a `torch.nn.Module`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn import kernels
from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.report import headline
from snn.graph.settings import checked_seed, whole_number
from snn.kernels.replay import Replays
from snn.model.arguments import check_state, checked_inputs, checked_mask, ids, listed, recorded_signals, valid_steps
from snn.model.draws import Draws
from snn.model.evaluation import Evaluation, effective
from snn.model.interventions import AddPoissonSpikes, Intervention, ScaleProjection, check_intervention, check_spiking
from snn.model.parameters import attribute, checked_weights, draw
from snn.model.plan import CLOCK, COUNT_MASK, Plan, make_plan
from snn.model.state import State, signature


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


class Model(nn.Module):
    """Runs a compiled network. It keeps no state between calls.

    Args:
        seed: For the starting weights, and by default for noise. Global generators are left alone.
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
        graph, recipe = bundle.graph, bundle.training
        self.bundle, self.seed, self.memory_budget = bundle, seed, memory_budget
        self._requested = backend
        self._surrogate = surrogate or (recipe.surrogate if recipe else None)
        self._stopped = frozenset(stop.signal for stop in recipe.stop_gradients) if recipe else frozenset()
        self._signature = signature(graph)
        self._plans: dict[tuple, Plan] = {}
        self._replays: dict[Plan, Replays] = defaultdict(Replays)
        self._keys = {name: attribute(name) for name in graph.parameters}
        self.register_buffer("_like", torch.zeros(()), persistent=False)  # follows .to(), with or without parameters
        for name, parameter in graph.parameters.items():
            self.register_parameter(self._keys[name], nn.Parameter(draw(parameter, seed), parameter.trainable))
            if parameter.mask is not None:
                self.register_buffer(f"{self._keys[name]} mask", torch.tensor(parameter.mask), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plans": {}, "_replays": defaultdict(Replays)}

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._replays = defaultdict(Replays)  # they hold the old weights
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.bundle.graph.name!r}: {headline(self.bundle.graph)}, backend={self._requested!r}"

    @property
    def surrogate(self) -> Surrogate | None:
        """The surrogate in use, or None where each population has its default."""
        return self._surrogate

    @property
    def backend(self) -> str:
        """The backend that runs the model, on its present device and in its present float type."""
        like = self._working()
        try:
            return kernels.choose_backend(self._requested, like.device, like.dtype)
        except kernels.KernelError as error:
            raise BackendError(str(error)) from None

    def parameter(self, parameter_id: str) -> nn.Parameter:
        """A weight as [source, target], or a learnable constant as stored: a positive one as its logarithm."""
        parameter_id = getattr(parameter_id, "id", parameter_id)
        if parameter_id not in self._keys:
            raise SnnError(f"expected one of the parameters {list(self._keys)}, got {parameter_id!r}")
        return getattr(self, self._keys[parameter_id])

    def constant(self, name: str) -> Tensor:
        """A neuron's or synapse's constant, such as "h.tau_mem", in its declared unit."""
        graph = self.bundle.graph
        if name in graph.parameters and graph.parameters[name].is_constant:
            return effective(graph.parameters[name], self.parameter(name), self._working().dtype)
        owner, _, field = name.rpartition(".")
        models: dict[str, Any] = {p.id: p.neuron for p in graph.populations.values()}
        models |= {k.id: k.synapse for k in graph.projections.values()}
        if owner not in models or field not in models[owner].rules:
            raise SnnError(f"there is no constant {name!r}; expected '<population or projection>.<keyword>'")
        return torch.tensor(models[owner].value(field)).to(self._working())

    def weights(self) -> dict[str, Tensor]:
        """A detached copy of every parameter, by id."""
        return {name: self.parameter(name).detach().clone() for name in self._keys}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets every parameter from what `weights()` returned. On an error, none is changed."""
        for name, value in checked_weights(self.bundle.graph, weights).items():
            self.parameter(name).copy_(value)

    @torch.no_grad()
    def constrain_(self) -> None:
        """Clamps every constrained parameter. Call it after each optimiser step."""
        for name, parameter in self.bundle.graph.parameters.items():
            if parameter.constraint:
                value = self.parameter(name).clamp_(*parameter.constraint.limits)
                if parameter.mask is not None:
                    value.mul_(getattr(self, f"{self._keys[name]} mask"))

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
    ) -> Run:
        """Runs the network for as many steps as the inputs have.

        Args:
            inputs: By name: (time, batch, width) in any number type, or a (time, batch) mask.
            state: An earlier run's, to continue it. Sums over time start again.
            record: "none", "observables", "full", or a list of observable names and signal ids.
            count: Populations whose spikes to count without recording them.
            count_mask: (time, batch), true at the steps to count. By default, all.
            seed: For membrane noise; by default the model's.
            steps: The length of the run, for a network without inputs. `batch` is then 1 by default.
        """
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        try:
            return run(inputs, state, record, count, count_mask, seed, interventions, steps, batch)
        except kernels.KernelError as error:
            raise BackendError(str(error)) from error

    def _working(self) -> Tensor:
        """A tensor with the device and float type of a run. State is never narrower than float32."""
        like: Any = self._buffers["_like"]
        return like if like.itemsize >= 4 else like.float()

    def _plan(
        self, record: str | tuple[str, ...], count: tuple[str, ...], masked: bool, edits: tuple[tuple[str, bool], ...]
    ) -> Plan:
        key, graph = (record, count, masked, edits), self.bundle.graph
        if key not in self._plans:
            for population in count:
                check_spiking(graph, population, "count")
            with torch.inference_mode(False), torch.device("cpu"):
                signals = recorded_signals(graph, record)
                self._plans[key] = make_plan(graph, self._surrogate, self._stopped, signals, count, masked, edits)
        return self._plans[key]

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
    ) -> Run:
        count, interventions = ids(count, "count"), listed(interventions)
        record = record if isinstance(record, str) else ids(record, "record")
        seed = self.seed if seed is None else checked_seed(seed, "seed")
        graph, like = self.bundle.graph, self._working()
        given, steps, batch = checked_inputs(graph, inputs, like, steps, batch)
        for change in interventions:
            check_intervention(graph, change)
        edits = [change for change in interventions if not isinstance(change, ScaleProjection)]
        added = tuple([(edit.population_id, isinstance(edit, AddPoissonSpikes)) for edit in edits])
        if count and count_mask is not None:
            given[COUNT_MASK] = checked_mask("count_mask", count_mask, (steps, batch), like)
        plan = self._plan(record, count, COUNT_MASK in given, added)
        program, kept = plan.program, valid_steps(graph, given, steps, like.dtype)
        if state is not None:
            check_state(state, self._signature, program, batch, like)
        first = 0 if state is None else state.completed_steps

        for name in self._stopped & given.keys():
            given[name] = x.detach() if isinstance(x := given[name], Tensor) else x
        for name in plan.noisy:
            given[f"noise {name}"] = Draws((steps, batch, graph.populations[name].size), first, f"noise {seed} {name}")
        for index, edit in enumerate(edits):
            shape = (steps, batch, graph.populations[edit.population_id].size)
            key = f"{type(edit).__name__} {edit.seed} {edit.population_id}"
            given[f"edit {index}"] = Draws(shape, first, key, edit.chance(graph.dt_ms))
        if CLOCK in program.inputs:
            given[CLOCK] = like.expand(steps, batch, 1)

        scales = tuple([change for change in interventions if isinstance(change, ScaleProjection)])
        evaluation = Evaluation(
            plan, steps, batch, scales, self._requested, self.memory_budget, like.device, like.dtype
        )
        own: Any = self._parameters  # quicker than getattr, which a parametrisation needs
        parameters = {name: own[key] if key in own else getattr(self, key) for name, key in self._keys.items()}
        past = ({}, {}) if state is None else (dict(state.values), dict(state.history))
        outputs, recordings, counts, variables, history = evaluation.run(
            self._replays[plan], given, kept, parameters, *past
        )
        return Run(outputs, recordings, State(variables, history, first + steps, self._signature), counts)
