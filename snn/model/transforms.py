"""How a model or a layer runs under `torch.compile`, `torch.export`, `torch.func` and `torch.jit.trace`.

None of them can see into a fused kernel. The compiler is told to leave the call alone. An export or a `torch.func`
transform gets the reference loop, which is plain PyTorch. It runs on a stand-in for the module, because a call keeps
tensors for the next one, and those that are made under a transform mean nothing outside it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from snn.errors import SnnError
from snn.kernels.private.transforms import AttributeKey, is_under_torch_func, outside_transforms, register_container
from snn.model.state import State

M = TypeVar("M", bound=nn.Module)


def call(module: Any, *arguments: Any) -> Any:
    """Calls `module._run`, in the way that suits whichever of PyTorch's tools is watching."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_call)(module, *arguments)
    return _call(module, *arguments)


def _call(module: Any, *arguments: Any) -> Any:
    if torch.jit.is_tracing():
        raise SnnError(
            f"{type(module).__name__}: torch.jit.trace would take one run's values and length for constants; "
            "use torch.export.export, or torch.onnx.export with dynamo=True"
        )
    if hides_values():
        with planning():
            module = module._reference_stand_in()
    return module._run(*arguments)


def hides_values() -> bool:
    """Whether a tensor may be a placeholder, or one of a `vmap`'s many, so that Python cannot branch on its values."""
    return torch.compiler.is_exporting() or is_under_torch_func()


@contextmanager
def planning() -> Iterator[None]:
    """A context for making what outlasts a call: ordinary CPU tensors, whatever mode the call is in."""
    with outside_transforms(), torch.inference_mode(False), torch.device("cpu"):
        yield


def stand_in(module: M, **attributes: Any) -> M:
    """A module that shares the very parameters of `module`, and differs from it in these attributes."""
    twin = object.__new__(type(module))  # `copy.copy` refuses a module that is parametrised
    vars(twin).update(vars(module) | attributes)
    return twin


def reference_backend(requested: str) -> str:
    """The backend of a stand-in. As elsewhere, a backend that was asked for by name runs or raises."""
    if requested not in ("auto", "reference"):
        tool = "torch.export" if torch.compiler.is_exporting() else "torch.func"
        raise SnnError(
            f"{tool} cannot see into the kernels of backend {requested!r}; use backend='reference' or 'auto'"
        )
    return "reference"


def check_draws_can_be_exported(seed: int | None, state: State | None) -> None:
    """Random numbers are made outside PyTorch, so an exported program would repeat those of its example for good."""
    if torch.compiler.is_exporting() and (seed is None or state is not None):
        raise SnnError(
            "this call draws random numbers (noise, a Poisson background or dropout), which an export would freeze; "
            "call .eval() to turn dropout off, or give a Model seed= and no state to export that one draw"
        )


def check_stimuli_can_be_exported(state: State | None) -> None:
    """A state's clock is no tensor, so each call of an exported program would get the same part of a stimulus."""
    if torch.compiler.is_exporting() and state is not None:
        raise SnnError(
            "an export that continues a state would freeze the time of its injected stimuli; "
            "export the whole run without a state, or feed the current through an input"
        )


def _parts_of(state: State) -> tuple[list[Any], list[Any]]:
    return [dict(state.variables), dict(state.history)], [state.completed_steps, state.signature, state.noise_seed]


def _named_parts_of(state: State) -> tuple[list[Any], list[Any]]:
    tensors, rest = _parts_of(state)
    return list(zip(map(AttributeKey, ("variables", "history")), tensors, strict=True)), rest


# This lets a state be an argument or a result of a function that is exported or transformed.
register_container(
    State,
    _parts_of,
    lambda tensors, rest: State(*tensors, *rest),
    serialized_type_name="snn.State",
    flatten_with_keys_fn=_named_parts_of,
)
