"""Reads a table from a CSV or TSV file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from snn.errors import SnnError
from snn.nlb.recordings.tables import Table, parse_number
from snn.storage.files import PathLike
from snn.storage.tables import read_csv_rows

FIRST_UNNAMED = "column_1"
"""What the first column is called if it has no name. That is where pandas and R write the labels of the rows."""

_MOST_TITLE_ROWS = 20
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_PADDED = re.compile(r"0[0-9]+")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


def read_table(path: PathLike, id_names: Sequence[str] = ("id",)) -> Table:
    """A file whose first row names its columns. `id_names` is as in `Table.of`. NumPy writes "# " before the names."""
    rows = _without_title(read_csv_rows(path))
    line, header = next(rows, (0, []))
    names = [name.removeprefix("# ").strip() or f"column_{index + 1}" for index, name in enumerate(header)]
    if all(parse_number(name) is not None for name in header):
        found = f"line {line} has only numbers" if header else "the file is empty"
        raise SnnError(f"{path}: expected a first row that names the columns, but {found}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SnnError(f"{path}, line {line}: more than one column is called {repeated[0]!r}")
    columns: list[list[str]] = [[] for _ in names]
    for number, cells in rows:
        if len(cells) > len(names):
            raise SnnError(
                f"{path}, line {number}: it has {len(cells)} cells, but line {line} names {len(names)} column(s); "
                "the file must start with the names of all its columns"
            )
        for column, cell in zip(columns, cells + [""] * (len(names) - len(cells)), strict=True):
            column.append(cell.strip())
    return Table.of(str(path), {name: _typed(cells) for name, cells in zip(names, columns, strict=True)}, id_names)


def _without_title(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """Skip lines of one cell at the start, such as a title, if a wider row of names follows them."""
    start = list(islice(rows, _MOST_TITLE_ROWS + 1))
    wide = next((index for index, (_, cells) in enumerate(start) if len(cells) > 1), 0)
    is_header = bool(start) and all(parse_number(cell) is None for cell in start[wide][1])
    return chain(start[wide if is_header else 0 :], rows)


def _typed(cells: list[str]) -> np.ndarray:
    """Whole numbers or floats if every cell is one, and otherwise text. Labels such as 007 stay text."""
    if all(map(_WHOLE.fullmatch, cells)):
        return np.array(cells, np.int64)
    # 1,234 could be either of two numbers. A cell such as 12,5 shows that the commas of its column are decimal.
    decimal = any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS_COMMA.fullmatch(cell) for cell in cells)
    decimal = decimal and not any("." in cell for cell in cells)
    numbers = [parse_number(cell.replace(",", ".") if decimal else cell) for cell in cells]
    is_text = None in numbers or any(map(_PADDED.fullmatch, cells))
    return np.array(cells, str) if is_text else np.array(numbers, float)
