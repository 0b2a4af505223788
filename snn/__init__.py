"""Simulate and train spiking neural networks on fused kernels.

Names load on first use, so `import snn` imports neither PyTorch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each area's `__all__` is exported from here. They are searched in this order, lightest first.
_AREAS = ("errors", "units", "dynamics", "graph", "model", "inputs", "execution", "loading", "profiling")
_MODULES = ("components", "kernels", "nir", "nlb", "nn", "ops", "plot", "readouts", "recipes", "training")

if TYPE_CHECKING:
    from snn.dynamics import *  # noqa: F403
    from snn.errors import *  # noqa: F403
    from snn.execution import *  # noqa: F403
    from snn.graph import *  # noqa: F403
    from snn.inputs import *  # noqa: F403
    from snn.loading import *  # noqa: F403
    from snn.model import *  # noqa: F403
    from snn.profiling import *  # noqa: F403
    from snn.units import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in _MODULES or name in _AREAS:
        return import_module(f"snn.{name}")
    if not name.startswith("_"):
        for area in _AREAS:
            module = import_module(f"snn.{area}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'snn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_MODULES, *(name for area in _AREAS for name in import_module(f"snn.{area}").__all__)})
