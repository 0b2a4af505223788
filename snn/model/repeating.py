"""What a trainer needs to know of a model in order to capture a whole update around its call."""

from collections.abc import Hashable

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from snn.kernels.capture import conditions
from snn.kernels.capture.capture import Capture
from snn.model.module import Model
from snn.model.names import CLOCK, COUNT_MASK

__all__ = ["Capture", "obstacle", "settings"]


def settings(model: Model) -> Hashable:
    """What a captured call takes as fixed, besides its inputs' shapes."""
    parameters = [(name, x.data_ptr(), x.requires_grad) for name, x in model.named_parameters()]
    return (
        model.training,
        model.delay_smoothing.value,
        model.slope_factor,
        conditions(model._working().device),
        *parameters,
    )


def obstacle(model: Model, steps: int, batch: int) -> str | None:
    """Why calls of this size, like those that the model has made so far, cannot be repeated from a capture."""
    graph, plans = model.bundle.graph, [plan for plan, _ in model._captured.values()]
    given = {CLOCK, COUNT_MASK, *(declared.signal.id for declared in graph.inputs.values())}
    size = max(plan.size(steps, batch) for plan in plans)
    if model.backend == "reference" or model._planner.has_custom_steps:
        return "the network runs on the reference backend, or has neurons or synapses of your own"
    if is_parametrized(model) or not all(isinstance(model.parameter(name), nn.Parameter) for name in graph.parameters):
        return "a weight is pruned or parametrised"
    if type(model) is not Model:
        return "the model is of a class of your own"
    if any(name not in given for plan in plans for name in plan.program.inputs):
        return "the network has dropout, noise or stimuli, which are made anew for each batch"
    if not all(plan.program.capturable for plan in plans):
        return "a kind of connection in the network, such as a sparse one, cannot be captured"
    if size > (model.memory_budget or size) or conditions(model._working().device, size) is None:
        return "a batch is too large for a capture to pay, or captures are turned off"
    return None
