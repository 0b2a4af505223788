"""The `snn` command that is running, for the provenance of what it writes. Importing this loads nothing heavy."""

from contextvars import ContextVar

COMMAND_LINE: ContextVar[tuple[str, ...] | None] = ContextVar("snn command line", default=None)
"""The words of the command, starting with "snn". It is None when the library is called from a user's program."""
