"""Turns a misspelt keyword into an error that names the element being declared."""

import functools
import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import ParamSpec, TypeVar

from snn.errors import SnnError

P = ParamSpec("P")
R = TypeVar("R")


class KeywordError(SnnError, TypeError):
    """A keyword that the callee does not take."""


def refuse_unknown(given: Iterable[str], known: list[str], what: str) -> None:
    """Raises for the first of `given` that is not `known`."""
    for keyword in given:
        if keyword not in known:
            close = get_close_matches(keyword, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known) or 'none'}"
            raise KeywordError(f"{what}: unknown keyword {keyword!r}; {hint}")


def strict_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that declares a named element."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        name = keywords.get("name", next((arg for arg in args if isinstance(arg, str)), ""))
        refuse_unknown(keywords, known, f"{function.__qualname__.removesuffix('.__init__')}({name!r})")
        return function(*args, **keywords)

    return checked
