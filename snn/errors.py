"""The error that bad input raises."""

__all__ = ["SnnError"]


class SnnError(ValueError):
    """A refusal. Its message names the element or file, what was expected and what arrived."""
