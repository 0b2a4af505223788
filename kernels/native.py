"""Work on tensors that PyTorch cannot see, because compiled code does it through their addresses.

An engine announces such work here, and a capture listens, so that neither needs to know the other.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Listener = Callable[[Callable[[], None], Any], None]

MOVABLE_BYTES = 1 << 17
"""When an action is repeated, an input of this size or more may have other memory. The action must look it up again."""

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def run_native(action: Callable[[], None], uses: Any) -> None:
    """Does `action`. A listener may repeat it later, and then keeps alive the memory that it `uses`."""
    action()
    if notify := listener.get():
        notify(action, uses)


def may_be_repeated() -> bool:
    """Whether something is listening, in which case the memory of the present work must never be reused."""
    return listener.get() is not None
