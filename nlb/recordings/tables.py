"""Tables of units and of trials, and the conditions that select their rows."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from snn.errors import SnnError

Conditions = str | Sequence[str]
"""One condition on a column, such as "group=good,mua" or "snr>=3", or several that must all hold."""

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*(?P<column>.+?)\s*(?P<sign>!=|<=|>=|==|=|<|>)\s*(?P<value>.*?)\s*")
_TRUTH = {"true": 1.0, "false": 0.0}
_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}


def listing(values: Any, most: int = 8) -> str:
    """The first few values, for a message."""
    items = [str(value) for value in values]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "none") + more


def parse_number(text: str) -> float | None:
    """The number in a cell of text: NaN if the cell says that there is none, and None if it holds anything else.

    True is 1 and false is 0, however Excel, R or pandas spelled them.
    """
    if (word := text.strip().lower()) in _MISSING:
        return np.nan
    if word in _TRUTH:
        return _TRUTH[word]
    try:
        return None if "_" in text else float(text)  # Python would read a label such as 1_2 as twelve.
    except ValueError:
        return None


@dataclass(frozen=True)
class Table:
    """Named columns of equal length. Each holds numbers, with NaN where one is missing, booleans or text."""

    name: str
    """What messages call the table."""
    ids: np.ndarray
    columns: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, name: str, columns: Mapping[str, Any], id_names: Sequence[str] = ("id",)) -> "Table":
        """A table from a mapping or a data frame. Its ids are the first of `id_names` that tells all rows apart.

        Without such a column they are the index of a data frame, or the row numbers from 0.
        """
        arrays = {str(key): _as_column(columns[key]) for key in columns}
        shapes = {key: array.shape for key, array in arrays.items()}
        if len(set(shapes.values())) != 1 or any(array.ndim != 1 for array in arrays.values()):
            raise SnnError(f"{name}: expected columns of equal length with one value a row, got the shapes {shapes}")
        rows = len(next(iter(arrays.values())))
        named = [array for wanted in id_names for key, array in arrays.items() if plain_name(key) == wanted]
        candidates = [*named, _as_column(getattr(columns, "index", ())), np.arange(rows)]
        return cls(name, as_ids(next(ids for ids in candidates if len(np.unique(ids)) == rows)), arrays)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.name, self.ids[rows], {name: values[rows] for name, values in self.columns.items()})

    def column(self, name: str) -> np.ndarray:
        """The column with this name or, failing that, the only one that differs from it in case or spaces."""
        columns = {"id": self.ids, **self.columns}
        found = [name] if name in columns else [key for key in columns if plain_name(key) == plain_name(str(name))]
        if len(found) != 1:
            raise SnnError(f"{self.name} has no column {name!r}; its columns are {', '.join(columns)}")
        return columns[found[0]]

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats."""
        values = self.column(name)
        if values.dtype.kind != "U":
            return values.astype(float)
        numbers = [parse_number(text) for text in values.tolist()]
        if None in numbers:
            row = numbers.index(None)
            raise SnnError(
                f"{self.name}: column {name!r} should hold plain numbers such as 1234.5, "
                f"but the row with id {self.ids[row]} has {str(values[row])!r}"
            )
        return np.array(numbers, float)

    def matching(self, conditions: Conditions) -> np.ndarray:
        """The numbers of the rows that meet every condition. It is an error if none does."""
        kept = np.ones(len(self), bool)
        for condition in as_list(conditions):
            column, sign, value = parse_condition(condition)
            kept &= self._meets(column, sign, value)
            if not kept.any():
                found = listing(np.unique(self.column(column)), most=20)
                raise SnnError(f"{self.name}: no row is left by {condition!r}; the values of {column!r} are {found}")
        return np.flatnonzero(kept)

    def _meets(self, column: str, sign: str, value: str) -> np.ndarray:
        values = self.column(column)
        wanted = [part.strip() for part in value.split(",")]
        if values.dtype.kind == "U" and sign not in _COMPARISONS:
            return np.isin(values, [value, *wanted], invert=sign == "!=")  # A label may itself contain a comma.
        numbers = [parse_number(part) for part in wanted]
        if None in numbers or (sign in _COMPARISONS and len(numbers) > 1):
            raise SnnError(f"{self.name}: column {column!r} is compared with a number, got {value!r}")
        # A float32 of 0.1 equals the typed 0.1 only after that is rounded in the same way.
        typed = np.array(numbers, values.dtype if values.dtype.kind == "f" else float)
        if sign in _COMPARISONS:
            return _COMPARISONS[sign](self.numbers(column), typed[0])
        equal = np.isin(values, typed) | (np.isnan(values) & np.isnan(typed).any())
        return equal != (sign == "!=")


def as_list(conditions: Conditions) -> list[str]:
    return [conditions] if isinstance(conditions, str | Mapping) else list(conditions)


def parse_condition(condition: str) -> tuple[str, str, str]:
    """The column, the sign and the value."""
    match = _CONDITION.fullmatch(condition) if isinstance(condition, str) else None
    if match is None:
        raise SnnError(f"expected a condition such as 'group=good,mua', 'group!=noise' or 'snr>=3', got {condition!r}")
    return match["column"], match["sign"], match["value"]


def as_ids(values: np.ndarray) -> np.ndarray:
    """Floats as integers, if they are all whole. MATLAB and spreadsheets store ids as floats."""
    is_whole = values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values == np.round(values)).all()
    return values.astype(np.int64) if is_whole else values


def plain_name(name: str) -> str:
    return name.lower().replace(" ", "_")


def _as_column(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind in "biufU" or array.ndim != 1:
        return array
    if array.dtype == object and all(each is None or isinstance(each, Real | np.bool_) for each in array):
        return array.astype(float)  # None becomes NaN.
    return np.array([each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in array], str)
