"""Every private name that we use in PyTorch, Numba and Triton, in one module for each.

A new release may drop any of them. Each module lists those that have gone in `private.missing`, which a test requires
to be empty. If one that only buys speed has gone, the product runs on without it.
"""

from pkgutil import resolve_name
from typing import Any


class PrivateNames:
    """Looks up the private names of one library, and remembers which have gone."""

    def __init__(self) -> None:
        self.missing: list[str] = []

    def optional(self, path: str, otherwise: Any = None) -> Any:
        """The object at "module:attribute.attribute", or `otherwise` if it has gone."""
        try:
            return resolve_name(path)
        except (ImportError, AttributeError):
            self.missing.append(path)
            return otherwise

    def required(self, path: str) -> Any:
        """The object at `path`, without which the product cannot work."""
        if (found := self.optional(path)) is None:
            library = path.partition(":")[0].partition(".")[0]
            raise ImportError(f"snnfuse needs {path}, which this release of {library} lacks; install an earlier one")
        return found
