"""Run a bundle on bound inputs. Names load on first use, which keeps the command line's help quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snn.execution.nwb_file import write_nwb
    from snn.execution.replaying import Replay, replay
    from snn.execution.result import ExecutionResult
    from snn.execution.simulation import simulate
    from snn.execution.spec import ExecutionSpec
    from snn.execution.spike_file import load_spike_times
    from snn.execution.weight_file import load_weight_samples

__all__ = [
    "ExecutionResult",
    "ExecutionSpec",
    "Replay",
    "load_spike_times",
    "load_weight_samples",
    "replay",
    "simulate",
    "write_nwb",
]
_HOMES = {
    "ExecutionResult": "result",
    "ExecutionSpec": "spec",
    "Replay": "replaying",
    "load_spike_times": "spike_file",
    "load_weight_samples": "weight_file",
    "replay": "replaying",
    "simulate": "simulation",
    "write_nwb": "nwb_file",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
