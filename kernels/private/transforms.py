"""PyTorch's private names that running under `torch.export` and `torch.func` takes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from snn.kernels.private import PrivateNames

private = PrivateNames()

is_under_torch_func = private.optional("torch:_C._are_functorch_transforms_active", lambda: False)
"""Whether a transform such as `grad` or `vmap` is under way."""
register_container = private.optional("torch.utils._pytree:register_pytree_node", lambda *_, **__: None)
"""Tells PyTorch how to take the tensors out of one of our classes, and how to put them back."""
AttributeKey = private.optional("torch.utils._pytree:GetAttrKey")
_without_modes = private.optional("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_without_torch_func = private.optional("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", nullcontext)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """A context in which new tensors are plain and have values, even while a call is being exported or transformed."""
    with _without_modes(), _without_torch_func():
        yield
