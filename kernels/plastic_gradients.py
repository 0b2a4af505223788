"""Refuses gradients through plastic links, which would ignore how spikes changed the weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snn.kernels.program import Key, Program, Result, Tensors


def guarding_plastic_links(
    program: Program, arguments: Mapping[Key, Any], run: Callable[[], Result], refusal: type[Exception]
) -> Result:
    """The result of `run`. If a gradient would pass through a plastic link's target, a backward pass raises.

    The forward pass does not, since most callers that leave gradients switched on never ask for any.
    """
    wanted = {key: x for key, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    reached = program.groups_reached(wanted if torch.is_grad_enabled() else ())
    link = next((name for name in program.plastic if program.links[name].target in reached), None)
    if link is None:
        return run()
    with torch.no_grad():
        result = run()
    target = program.links[link].target
    culprits = [f"the {role} of {name!r}" for role, name in wanted if target in program.groups_reached([(role, name)])]
    message = (
        f"no gradient passes through the plastic projection {link!r}, but {', '.join(culprits)} "
        f"require{'s' * (len(culprits) == 1)} one and can change its target, {target!r}. Make what feeds that target "
        "untrainable, or use the weights that plasticity left in a network without it"
    )

    def tied(tensors: Tensors) -> Tensors:
        return {name: _Refusal.apply(x, partial(refusal, message), *wanted.values()) for name, x in tensors.items()}

    state = {name: tuple(tied(dict(enumerate(values))).values()) for name, values in result.state.items()}
    return result._replace(recorded=tied(result.recorded), state=state, history=tied(result.history))


class _Refusal(torch.autograd.Function):
    """Ties a result to the arguments that it depends on, so that their gradients cannot be silently missing."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, error: Callable[[], Exception], *_: Tensor) -> Tensor:
        ctx.error = error
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise ctx.error()
