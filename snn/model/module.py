"""A bundle as a `torch.nn.Module`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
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
from snn.model import transforms
from snn.model.annealing import AnnealedSettings
from snn.model.arguments import check_state, checked_inputs, checked_mask, valid_steps
from snn.model.calls import Call, Changes, Span, add_made_inputs, as_spike_times, wishes_of
from snn.model.evaluation import Evaluation
from snn.model.explanation import explanation
from snn.model.interventions import (
    Intervention,
)
from snn.model.names import COUNT_MASK
from snn.model.plan import Plan
from snn.model.planner import Planner, shared_planner
from snn.model.resetting import reset_model_state
from snn.model.run import Run
from snn.model.saving import save_model
from snn.model.shapes import state_as_rows
from snn.model.state import State, signature
from snn.model.weight_samples import as_samples, sample_steps, weights_of_sample
from snn.model.wishes import Wishes
from snn.settings import checked_seed, whole_number
from snn.storage.files import PathLike
from snn.units import Quantity


class BackendError(SnnError, kernels.KernelError):
    """A backend cannot run this model."""


class _Captured(dict[Wishes, tuple[Plan, CapturedCalls]]):
    """A model's captured calls. They are bound to its memory, so a copy or a pickle of it has none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Captured, ()

    def of(self, wishes: Wishes, plan: Plan) -> CapturedCalls:
        """Those of one kind of call. They are dropped when its plan is made again."""
        if wishes not in self or self[wishes][0] is not plan:
            self[wishes] = plan, CapturedCalls()
        return self[wishes][1]


class Model(AnnealedSettings):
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

    def _modes(self) -> tuple[bool, bool]:
        """The two `Wishes` that come from the model rather than from a call's arguments."""
        return self.training and self._planner.has_dropout, self._slope is not None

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
        inputs: Mapping[str, Tensor | kernels.Stream] | None = None,
        state: State | None = None,
        *,
        record: str | Iterable[str] = "observables",
        count: Iterable[str] = (),
        count_mask: Tensor | None = None,
        seed: int | None = None,
        interventions: Sequence[Intervention] = (),
        steps: int | Quantity | None = None,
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
            steps: The length of the run, as a number or a time, for a network without inputs. `batch` is then by
                default 1, or the number of samples that its stimuli have values for.
            spike_times: Populations whose spikes to return as events, in memory that follows their number.
            weights_every: How often to keep a copy of the plastic weights, in `run.weights`.
            progress: Called now and then with the number of steps that are done.
        """
        options = record, count, count_mask, seed, interventions, steps, batch, spike_times, weights_every, progress
        try:
            return transforms.call(self, {} if inputs is None else inputs, state, *options)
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

    def _run(self, *arguments: Any) -> Run:
        """Checks a `Call`, finds its plan, makes its inputs and runs it."""
        call, graph, like = Call(*arguments), self.bundle.graph, self._working()
        backend = kernels.choose_backend(self._requested, like.device, like.dtype)
        sources, steps, batch = checked_inputs(graph, call.inputs, like, call.steps, call.batch)
        changes = Changes.of(graph, call.interventions)
        no_grad = self._planner.has_custom_steps and not torch.is_grad_enabled()
        wishes = wishes_of(call, changes, no_grad, *self._modes())
        if wishes.masked_count:
            sources[COUNT_MASK] = checked_mask("count_mask", call.count_mask, (steps, batch), like)
        plan = self._planner.plan(wishes, fused=backend != "reference")
        kept = valid_steps(graph, sources, steps, like.dtype)
        if (state := call.state) is not None:
            check_state(state, self._signature, plan.program, plan.shapes, batch, like)
        if not torch.compiler.is_exporting():  # it allocates nothing, and its batch size may be a symbol
            plan.size_limit.check(steps, batch, gradients=torch.is_grad_enabled())

        span = Span(0 if state is None else state.completed_steps, steps, batch)
        for name in self._planner.stopped & sources.keys():
            sources[name] = x.detach() if isinstance(x := sources[name], Tensor) else x
        stream = add_made_inputs(sources, plan, call, changes.edits, span, like)
        sources |= self._annealed(like)

        after = sample_steps(graph, call.weights_every, *span)
        evaluation = Evaluation(
            plan,
            steps,
            batch,
            changes.scales,
            backend,
            self.memory_budget,
            like.device,
            like.dtype,
            call.progress,
            after,
        )
        parameters = {name: self._bounded(name) for name in self._keys}
        past = ({}, {}) if state is None else (dict(state.variables), dict(state.history))
        past = state_as_rows(*past) if plan.shapes else past
        results = evaluation.run(self._captured.of(wishes, plan), sources, kept, parameters, *past)

        outputs, recordings, counts, events, variables, history, sampled = (
            plan.shapes.restore(results) if plan.shapes else results
        )
        state = State(variables, history, span.first + steps, self._signature, stream)
        weights = {} if call.weights_every is None else as_samples(graph, sampled, state, span.first, after)
        return Run(outputs, recordings, state, counts, as_spike_times(graph, wishes.spike_times, events, span), weights)
