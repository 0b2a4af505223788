"""The most memory that a file or a request may ask for in one piece."""

import os

from snn.errors import SnnError

DEFAULT_MAX_GIB = 8


def check_size(what: str, size: int) -> None:
    """Refuse `size` bytes, before they are allocated, if they pass the limit: `SNN_MAX_GIB`, or 8 GiB."""
    setting = os.environ.get("SNN_MAX_GIB", DEFAULT_MAX_GIB)
    try:
        limit = float(setting)
    except ValueError:
        raise SnnError(f"SNN_MAX_GIB must be a number of GiB, got {setting!r}") from None
    if size > limit * 2**30:
        raise SnnError(
            f"{what} would take {size / 2**30:,.1f} GiB, past the limit of {limit:g} GiB; "
            "if that size is intended, raise the limit with the environment variable SNN_MAX_GIB"
        )
