"""The tensor work of a call: from checked inputs and stored parameters, through the scan, to the readouts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from snn import kernels
from snn.errors import SnnError
from snn.graph.elements import Parameter
from snn.kernels.capture import CapturedCalls, conditions
from snn.kernels.fused.run import autocasts_to_bfloat16
from snn.kernels.program import Tensors, read_stream
from snn.model.constraints import values_to_check
from snn.model.formulas import Results
from snn.model.interventions import ScaleProjection
from snn.model.names import ANNEALED, is_internal
from snn.model.plan import Plan

_CAPTURED = {"cpu": "cpu", "cuda": "triton"}
"""The backend whose calls can be captured, by device."""


def effective(parameter: Parameter, value: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter as the equations use it. The kernels apply its mask."""
    value = value if value.dtype == dtype else value.to(dtype)
    return value.exp() if parameter.logarithmic else value


def _apart(x: Tensor) -> Tensor:
    """A result that no other depends on in autograd, which is how a captured call's results are."""
    return x.view_as(x) if x.requires_grad else x


class Evaluation(NamedTuple):
    """All that decides a call's operations, besides its tensors' shapes and types."""

    plan: Plan
    steps: int
    batch: int
    scales: tuple[ScaleProjection, ...]
    backend: str
    memory_budget: int | None
    device: torch.device
    dtype: torch.dtype
    progress: Callable[[int], None] | None
    sample_after: range
    """The numbers of steps after which the plastic weights are sampled."""
    bfloat16: bool = False
    """Whether the call was made under bfloat16 autocast."""

    def run(
        self, captured: CapturedCalls, inputs: Mapping[Any, Tensor | kernels.Stream], *others: Tensors
    ) -> Sequence[Tensors]:
        """The call, outside any autocast. A small one on a fused backend is captured once it recurs."""
        plan, steps, batch, _, backend, budget, device, _, progress, *_ = self
        if torch.is_autocast_enabled(device.type):
            evaluation = self._replace(bfloat16=autocasts_to_bfloat16(device))
            with torch.autocast(device.type, enabled=False):
                return evaluation.run(captured, inputs, *others)
        size = plan.size(steps, batch)
        capturable = backend == _CAPTURED.get(device.type) and plan.program.capturable and size <= (budget or size)
        if not capturable or progress or (valid_under := conditions(device, size)) is None:
            return self(inputs, *others)
        # A capture takes tensors only, so streams, such as that of the noise, are read beforehand.
        whole = {name: self._whole(name, x) for name, x in inputs.items()}
        return captured(self, (whole, *others), device, valid_under)  # type: ignore[arg-type]

    def _whole(self, name: str, x: Tensor | kernels.Stream) -> Tensor:
        return x if isinstance(x, Tensor) else read_stream(name, x, 0, self.steps, self.device)

    def __call__(
        self,
        inputs: Mapping[Any, Tensor | kernels.Stream],
        valid_steps: Tensors,
        parameters: Tensors,
        variables: Tensors,
        history: Tensors,
    ) -> tuple[Tensors, ...]:
        """The outputs, recordings, counts and events, the state's variables and history, and sampled weights."""
        plan, graph = self.plan, self.plan.graph
        values = {name: effective(graph.parameters[name], x, self.dtype) for name, x in parameters.items()}
        # Summed before the scan, which then finds the weights in the cache.
        totals = [values_to_check(graph.parameters[name], x.detach()).sum() for name, x in values.items()]
        result = self._scan(inputs, values, variables, history)
        rows = {
            variable: row
            for name, group in plan.program.groups.items()
            for variable, row in zip(group.states, result.state[name], strict=True)
        }
        fault = self._fault(totals, rows)
        if result.events and fault.isnan().any():  # a list of spikes has no place for a NaN
            raise SnnError(
                "the simulation diverged: a weight or a voltage is not finite, so there are no spike times; "
                "try a smaller dt, or smaller weights or inputs"
            )
        tallies = {tally.name: rows[tally.name] + fault for step in plan.steps.values() for tally in step.tallies}
        for signal, sequence in result.recorded.items():
            if self.backend == "reference":
                result.recorded[signal] = sequence + fault
            else:  # in place and unseen by autograd, since a recording may be too large to copy
                sequence.data.add_(fault)
        for name in plan.returned_inputs:
            whole = self._whole(name, inputs[name]).to(self.dtype)
            result.recorded[name] = whole[..., 0] if graph.signals[name].signal_type == "mask" else whole
        found = Results(self.steps, result.recorded, tallies, values, valid_steps)
        outputs, recordings, counts = (
            {name: _apart(formula(found)) for name, formula in formulas.items()}
            for formulas in (plan.outputs, plan.recordings, plan.counts)
        )
        plastic, sampled = (
            {plan.owners[name].weight: plan.program.plastic[name].connections.unprepare(x) for name, x in part.items()}
            for part in (result.weights, result.sampled_weights)
        )
        return (
            outputs,
            recordings,
            counts,
            result.events,
            {name: row for name, row in rows.items() if not is_internal(name)} | plastic,
            result.history,
            sampled,
        )

    def _fault(self, totals: list[Tensor], variables: Tensors) -> Tensor:
        """NaN for each sample that met a NaN or an infinity, and otherwise zero. It broadcasts to (batch, 1).

        `totals` holds the sum of each parameter.
        A cell with a NaN voltage only falls silent, and a kernel never reads the weights of a silent source, so the
        results alone would look ordinary. Nothing here waits for a GPU.
        """
        voltages = [variables[f"{name}.voltage"].detach().sum(1, keepdim=True) for name in self.plan.graph.populations]
        terms = [*totals, *voltages] or [torch.zeros((), device=self.device)]
        return sum(terms[1:], terms[0]) * 0

    def _scan(
        self, inputs: Mapping[Any, Tensor | kernels.Stream], values: Tensors, variables: Tensors, history: Tensors
    ) -> kernels.Result:
        plan, program = self.plan, self.plan.program
        if not program.groups:
            return kernels.Result({}, {}, {}, {})
        # These come with the inputs, so that a capture reads them anew at each call.
        values = values | {name: cast(Tensor, inputs[name]) for name in ANNEALED if name in inputs}
        weights, learned = plan.weights(values, self.scales), plan.learned(values, self.scales)
        for name, kind in program.plastic.items() if variables else ():
            weights[name] = kind.connections.prepare(variables[plan.owners[name].weight])
        start = {}
        for name, group in program.groups.items():
            if not variables or all(map(is_internal, group.states)):
                start[name] = plan.start(name, learned, self.device, self.dtype)
            else:
                carried = [variables[variable] for variable in group.states if not is_internal(variable)]
                if len(carried) < len(group.states):  # the internal states come last, and start again
                    fresh = plan.start(name, learned, self.device, self.dtype)[len(carried) :]
                    carried += fresh.detach().expand(-1, self.batch, -1).unbind()
                start[name] = torch.stack(carried)
        return kernels.scan(
            program,
            {name: inputs[name] for name in program.inputs},
            weights,
            learned,
            start,
            history,
            backend=self.backend,
            memory_budget=self.memory_budget,
            progress=self.progress,
            sample_after=self.sample_after,
            refusal=SnnError,
            bfloat16=self.bfloat16,
        )
