"""Captured calls: a small call that keeps recurring is repeated without the Python that chose its operations.

This folder knows only functions of tensors. `SNN_CAPTURE=0` turns it off.
"""

from snn.kernels.capture.calls import CapturedCalls
from snn.kernels.capture.conditions import conditions

__all__ = ["CapturedCalls", "conditions"]
