"""Decides which calls to capture, and keeps the latest few."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch

from snn.kernels.capture.call import CapturedCall, Function, PlainCall, Tensors, flat
from snn.kernels.capture.conditions import outline
from snn.kernels.private import pytorch

_KEPT = 3  # training, its short last batch, and validation
_FIRST_PLAIN_CALLS = 2  # after these, everything is compiled
_MOST_PLAIN_CALLS = 64  # so many take several times as long as making a capture


class CapturedCalls:
    """Runs calls, from a capture once calls of the same outline have recurred."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._plain_calls = _FIRST_PLAIN_CALLS
        self._seen: dict[Hashable, int] = {}
        self._captured: dict[Hashable, CapturedCall | Literal[False]] = {}
        """The most recently used comes last. False marks a call that was found not to be worth capturing."""

    def __call__(
        self, function: Function, arguments: Sequence[Tensors], device: torch.device, valid_under: Hashable
    ) -> Sequence[Tensors]:
        """`function(*arguments)`. Equal functions must do the same operations. `valid_under` is from `conditions`."""
        tensors, names = flat(arguments), [*map(tuple, arguments)]
        if any(map(pytorch.has_hooks, tensors)):  # one node would run the hooks of unused tensors too
            return function(*arguments)
        key = function, valid_under, torch.is_grad_enabled(), *names, *map(outline, tensors)
        with self._lock:
            call = self._captured.pop(key, None)
            if call is not None:
                self._captured[key] = call
            elif (earlier := self._seen.pop(key, 0)) < self._plain_calls:
                _add(self._seen, key, earlier + 1, 2 * _KEPT)
            else:
                if len(self._captured) == _KEPT:  # or outlines that take turns would push each other out for ever
                    self._plain_calls = min(2 * self._plain_calls, _MOST_PLAIN_CALLS)
                call = CapturedCall(PlainCall(function, names, device), tensors, valid_under, self._lock)
                call = call.usable() and call
                _add(self._captured, key, call, _KEPT)
        return call(tensors) if call else function(*arguments)


def _add(latest: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    """Adds an entry, and drops the oldest if there are then too many."""
    latest[key] = value
    if len(latest) > most:
        del latest[next(iter(latest))]
