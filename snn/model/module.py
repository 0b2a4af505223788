"""A bundle as a `torch.nn.Module`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from torch import Tensor

from snn import kernels
from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.report import headline
from snn.kernels.capture import CapturedCalls
from snn.kernels.links.poisson import KEY_BYTES
from snn.model import transforms
from snn.model.arguments import check_state, checked_inputs, checked_mask, ids, listed, valid_steps
from snn.model.delays import checked_smoothing, smoothing_decay
from snn.model.draws import Keys, noise_seed, random_inputs
from snn.model.dropout import dropout_inputs
from snn.model.evaluation import Evaluation
from snn.model.explanation import explanation
from snn.model.interventions import (
    AddPoissonSpikes,
    FreezeWeights,
    Intervention,
    ScaleProjection,
    SpikeEdit,
    check_intervention,
)
from snn.model.lowering import Edit
from snn.model.names import CLOCK, COUNT_MASK, KEYS, SLOPE, SMOOTHING
from snn.model.network_parameters import NetworkParameters
from snn.model.plan import Plan
from snn.model.planner import Planner, Wishes, shared_planner
from snn.model.resetting import reset_model_state
from snn.model.saving import save_model
from snn.model.shapes import state_as_rows
from snn.model.spike_times import SpikeTimes
from snn.model.state import State, signature
from snn.model.stimuli import stimulus_inputs
from snn.model.weight_samples import WeightSamples, as_samples, sample_steps, weights_of_sample
from snn.settings import checked_seed, whole_number
from snn.storage.files import PathLike
from snn.units import Quantity, ms, scalar


class BackendError(SnnError, kernels.KernelError):
    """A backend cannot run this model."""


@dataclass(frozen=True, eq=False)
class Run:
    """What a call returns. Gradients flow from all of it."""

    outputs: dict[str, Tensor]
    recordings: dict[str, Tensor]
    state: State
    counts: dict[str, Tensor]
    """Each cell's number of spikes, shaped (batch, *cells), for the populations in `count`."""
    spike_times: dict[str, SpikeTimes] = field(default_factory=dict)
    """For the populations in `spike_times`. They carry no gradient."""
    weights: dict[str, WeightSamples] = field(default_factory=dict)
    """With `weights_every`, those of the plastic projections over time, by the id of the parameter."""


torch.export.register_dataclass(Run, serialized_type_name="snn.Run")


class _Captured(dict[Wishes, tuple[Plan, CapturedCalls]]):
    """A model's captured calls. They are bound to its memory, so a copy or a pickle of it has none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Captured, ()


class Model(NetworkParameters):
    """Runs a compiled network. It keeps no state between calls.

    Args:
        seed: For the starting weights. Global generators are left alone.
        backend: "cpu", "triton", "reference", or "auto" for the fastest that fits the device and float type.
        surrogate: The derivative of a spike. By default the recipe's, or one scaled to each population.
        memory_budget: Bytes to keep for the backward pass. Past it, parts of the run are computed again.
    """

    _smoothing_ms = 0.0
    _slope: float | None = None

    def __init__(
        self,
        bundle: Bundle,
        seed: int = 0,
        backend: str = "auto",
        surrogate: Surrogate | None = None,
        memory_budget: float | None = None,
    ) -> None:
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
        super().__init__(bundle, seed)
        self.memory_budget = memory_budget
        self._requested = backend
        self._signature = signature(bundle.graph)
        self._planner = Planner(bundle, surrogate)
        self._captured = _Captured()

    @classmethod
    def short_lived(cls, bundle: Bundle, seed: int, backend: str) -> Self:
        """A model that shares what it traces with the other such models of its bundle, as each simulation's does.

        It is in evaluation mode, so it has no dropout.
        """
        model = cls(bundle, seed, backend).eval()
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
    def slope_factor(self) -> float:
        """Multiplies the slope of every population's surrogate; by default 1.

        Once it has been set, changing it compiles nothing. It is not stored with the weights.
        """
        return 1.0 if self._slope is None else self._slope

    @slope_factor.setter
    def slope_factor(self, factor: float) -> None:
        if (factor := scalar(factor, "1", "slope_factor")) <= 0:
            raise SnnError(f"slope_factor: expected a positive number, got {factor:g}")
        if self.surrogate and "slope" not in self.surrogate.rules:
            raise SnnError(f"slope_factor: {type(self.surrogate).__name__} has no constant called slope")
        self._slope = factor

    def _annealed(self, like: Tensor) -> dict[Any, Tensor]:
        """The present value of each constant in `ANNEALED` that this model's calls supply."""
        graph, numbers = self.bundle.graph, {} if self._slope is None else {SLOPE: self._slope}
        if graph.learned_delays:
            numbers[SMOOTHING] = smoothing_decay(self._smoothing_ms / graph.dt_ms)
        return {name: like.new_full((), number) for name, number in numbers.items()}

    def _modes(self) -> tuple[bool, bool]:
        """The two `Wishes` that come from the model rather than from a call's arguments."""
        return self.training and self._planner.has_dropout, self._slope is not None

    @property
    def delay_smoothing(self) -> Quantity:
        """The standard deviation in time over which each projection with learned delays spreads a spike; by default 0.

        A wide one lets a delay feel spikes that are far away. The filter is causal, and so also delays the whole
        projection, by up to 1.73 times the width. Changing it compiles nothing. It is not stored with the weights.
        """
        return self._smoothing_ms * ms

    @delay_smoothing.setter
    def delay_smoothing(self, width: Quantity) -> None:
        self._smoothing_ms = checked_smoothing(self.bundle.graph, width)

    @property
    def backend(self) -> str:
        """The backend that runs the model, on its present device and in its present float type."""
        like = self._working()
        try:
            return kernels.choose_backend(self._requested, like.device, like.dtype)
        except kernels.KernelError as error:
            raise BackendError(str(error)) from None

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
        weights_every: Quantity | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> Run:
        """Runs the network for as many steps as the inputs have.

        Args:
            inputs: By name: (time, batch, ...) as declared, in any number type, or a (time, batch) mask.
            state: An earlier run's, to continue it. Sums over time start again.
            record: "none", "observables", "full", or a list of observable names and signal ids.
            count: Populations whose spikes to count without recording them.
            count_mask: (time, batch), true at the steps to count. By default, all.
            seed: For membrane noise and Poisson backgrounds. By default that of `state`, or else a new one from
                PyTorch's global generator. Dropout follows it too, but is never taken from `state`.
            steps: The length of the run, for a network without inputs. `batch` is then by default 1, or the number of
                samples that its stimuli have values for.
            spike_times: Populations whose spikes to return as events, in memory that follows their number.
            weights_every: How often to keep a copy of the plastic weights, in `run.weights`.
            progress: Called now and then with the number of steps that are done.
        """
        try:
            reports = record, count, count_mask, spike_times, weights_every, progress
            return transforms.call(self, inputs, state, seed, interventions, steps, batch, *reports)
        except kernels.KernelError as error:
            raise BackendError(str(error)) from error

    def reset_state(self, state: State, samples: Tensor | Sequence[int]) -> State:
        """A copy of `state` in which some samples start afresh. `samples` is their indices, or a boolean for each."""
        return reset_model_state(self, state, samples)

    def adopt_weights(self, state: State, sample: int | None = None) -> None:
        """Makes the plastic weights of `state` the model's own, from which later runs start. A batch needs `sample`."""
        self.load_weights(self.weights() | weights_of_sample(self.bundle.graph, self._signature, state, sample))

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the network and its weights, as they act, to one file for `snn.load` and `snn sim --load-weights`.

        The write is atomic. It replaces a file that `save` wrote, but any other only with `overwrite`.
        """
        return save_model(self, path, overwrite)

    def _stand_in(self, bundle: Bundle, **attributes: Any) -> Self:
        """A model that runs `bundle` on these very parameters, and keeps its plans and captures to itself."""
        own = {"_planner": Planner(bundle, self.surrogate), "_captured": _Captured()}
        return transforms.stand_in(self, bundle=bundle, **own, **attributes)

    def _reference_stand_in(self) -> Self:
        return self._stand_in(deepcopy(self.bundle), _requested=transforms.reference_backend(self._requested))

    def explain(self, steps: int = 1000, batch: int | None = None, file: TextIO | None = None) -> None:
        """Prints how a call of this size will run.

        That is its stages, each link's kind and algorithms, the GPU scheme, its memory and its generated source.
        The batch is by default 32, or 1 for a network without inputs.
        """
        if batch is None:
            batch = self.bundle.graph.samples or (32 if self.bundle.graph.inputs else 1)
        steps, batch = whole_number(steps, "explain(steps=)"), whole_number(batch, "explain(batch=)")
        backend, like = self.backend, self._working()
        dropout, annealed_slope = self._modes()
        plan = self._planner.plan(Wishes(dropout=dropout, annealed_slope=annealed_slope), fused=backend != "reference")
        with torch.enable_grad():
            values: dict[Any, Tensor] = {name: self.parameter(name).to(like.dtype) for name in self._keys}
            weights, learned = plan.weights(values), plan.learned(values | self._annealed(like))
        lines = explanation(plan, weights, learned, steps, batch, like.device, backend, self.memory_budget)
        print(*lines, sep="\n", file=file)

    def _run(
        self,
        inputs: Any,
        state: State | None,
        seed: int | None,
        interventions: Any,
        steps: int | None,
        batch: int | None,
        record: Any,
        count: Any,
        count_mask: Tensor | None,
        spike_times: Any,
        weights_every: Any,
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
        edits = [change for change in interventions if isinstance(change, SpikeEdit)]
        frozen = tuple([change.projection_id for change in interventions if isinstance(change, FreezeWeights)])
        scales = tuple([change for change in interventions if isinstance(change, ScaleProjection)])
        if count and count_mask is not None:
            sources[COUNT_MASK] = checked_mask("count_mask", count_mask, (steps, batch), like)
        added = tuple([Edit(edit.population_id, isinstance(edit, AddPoissonSpikes), edit.cells) for edit in edits])
        no_grad = self._planner.has_custom_steps and not torch.is_grad_enabled()
        timed = tuple(dict.fromkeys(ids(spike_times, "spike_times")))
        wishes = Wishes(record, count, COUNT_MASK in sources, added, no_grad, timed, *self._modes(), frozen)
        plan = self._planner.plan(wishes, fused=backend != "reference")
        kept = valid_steps(graph, sources, steps, like.dtype)
        if state is not None:
            check_state(state, self._signature, plan.program, plan.shapes, batch, like)
        if not torch.compiler.is_exporting():  # it allocates nothing, and its batch size may be a symbol
            plan.size_limit.check(steps, batch, gradients=torch.is_grad_enabled())

        first, stream = (0, None) if state is None else (state.completed_steps, state.noise_seed)
        if plan.noisy or plan.counted or KEYS in plan.program.inputs or any(edit.seed is None for edit in edits):
            stream = noise_seed(seed, state)
        sources |= random_inputs(graph, plan.noisy, edits, stream, first, steps, batch)
        if plan.currents or plan.counted:
            transforms.check_stimuli_can_be_exported(state)
            sources |= stimulus_inputs(graph, plan.currents, plan.counted, stream, first, steps, batch, like.dtype)
        if KEYS in plan.program.inputs:
            sources[KEYS] = Keys((steps, batch, KEY_BYTES), first, f"background {stream}")
        for name in self._planner.stopped & sources.keys():
            sources[name] = x.detach() if isinstance(x := sources[name], Tensor) else x
        if plan.dropouts:
            sources |= dropout_inputs(graph, plan.dropouts, sources, seed, first, steps, batch)
        if CLOCK in plan.program.inputs:
            sources[CLOCK] = like.expand(steps, batch, 1)
        sources |= self._annealed(like)

        if wishes not in self._captured or self._captured[wishes][0] is not plan:
            self._captured[wishes] = plan, CapturedCalls()
        after = sample_steps(graph, weights_every, first, steps, batch)
        evaluation = Evaluation(
            plan, steps, batch, scales, backend, self.memory_budget, like.device, like.dtype, progress, after
        )
        parameters = {name: self._bounded(name) for name in self._keys}
        past = ({}, {}) if state is None else (dict(state.variables), dict(state.history))
        if plan.shapes:
            past = state_as_rows(*past)
        results = evaluation.run(self._captured[wishes][1], sources, kept, parameters, *past)
        outputs, recordings, counts, events, variables, history, sampled = (
            plan.shapes.restore(results) if plan.shapes else results
        )
        spikes = {}
        for name in wishes.spike_times:
            at, samples, cells = events[f"{name}.spikes"]
            spikes[name] = SpikeTimes(
                at, samples, cells, graph.dt_ms, graph.populations[name].size, batch, first, steps
            )
        state = State(variables, history, first + steps, self._signature, stream)
        weights = {} if weights_every is None else as_samples(graph, sampled, state, first, after)
        return Run(outputs, recordings, state, counts, spikes, weights)
