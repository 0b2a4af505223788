"""MNIST as a CSV file: one image a row, with its label in one of the columns."""

import re
from pathlib import Path

import numpy as np

from snn.errors import SnnError
from snn.storage import check_size
from snn.storage.tables import read_csv_rows

_COLUMNS = 28 * 28 + 1
_LABEL_NAMES = ("label", "labels", "class", "target", "digit", "y")
_PIXEL_NAME = re.compile(r"(\D*)(\d{1,9})(?:x(\d{1,9}))?")  # as in pixel12, V12 or 12, or row by column as in 1x12


def read_pixel_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and the labels. Every row but a header becomes a sample, or is refused by its line number."""
    names: list[str] = []
    lines: list[int] = []
    values = bytearray()  # grows in place, where a list of rows would have to be copied into a table
    index_columns = 0
    for line, cells in read_csv_rows(path):
        is_header = not names and not lines and _is_header(cells)
        if is_header and len(cells) == _COLUMNS + 1 and not cells[0]:
            index_columns = 1  # pandas and R number the rows in a first column that has no name.
        if len(cells) - index_columns != _COLUMNS:
            raise SnnError(
                f"{path}, line {line}: expected {_COLUMNS - 1} pixels and a label, separated by commas, semicolons or "
                f"tabs; got {len(cells) - index_columns} columns, starting with {cells[0][:40]!r}"
            )
        if is_header:
            names = _names(cells[index_columns:])
            continue
        check_size(f"{path}, up to line {line},", 4 * _COLUMNS * (len(lines) + 1))
        try:
            values += np.array(cells[index_columns:], np.float32).tobytes()
        except ValueError:
            column = next(i for i in range(index_columns, len(cells)) if _number(cells[i]) is None)
            raise SnnError(f"{path}, line {line}, column {column + 1}: {cells[column]!r} is not a number") from None
        lines.append(line)
    if not lines:
        raise SnnError(f"{path} holds no images; expected rows of {_COLUMNS - 1} pixels and a label")

    table = np.frombuffer(values, np.float32).reshape(-1, _COLUMNS)
    label = _label_column(path, names, table)
    valid = (table >= 0) & (table <= 255)
    valid[:, label] = (
        (table[:, label] >= 0) & np.isfinite(table[:, label]) & (table[:, label] == table[:, label].round())
    )
    if not valid.all():
        row, column = divmod(int(valid.argmin()), _COLUMNS)
        expected = "a label, a whole number from 0" if column == label else "a pixel in 0-255"
        where = f"{path}, line {lines[row]}, column {index_columns + column + 1}"
        raise SnnError(f"{where}: expected {expected}; got {table[row, column]:g}")
    pixels = table.take(_pixel_columns(names, label), axis=1)
    if pixels.max() <= 1:
        raise SnnError(
            f"{path}: expected pixels in 0-255, but none is above 1; use `snn data arrays` for scaled images"
        )
    return pixels, table[:, label].copy()


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _names(cells: list[str]) -> list[str]:
    """Column names in lower case, without the `#` that `numpy.savetxt` puts before the first."""
    return [cell.strip("# ").lower() for cell in cells]


def _is_header(cells: list[str]) -> bool:
    """Whether a first row names the columns, which may be by number, as in `0,1,...,783,label`.

    An image with a faulty cell is no header, because most of its cells are still pixels. Nor is a row of missing
    values, because it repeats one word.
    """
    pixels = sum(value is not None and 0 <= value <= 255 for value in map(_number, cells))
    names = set(_names(cells))
    return pixels < len(cells) / 2 and (len(names) == len(cells) or not names.isdisjoint(_LABEL_NAMES))


def _label_column(path: Path, names: list[str], table: np.ndarray) -> int:
    """The column that the header names or, if it names none, the end of the table that holds digits."""
    named = [column for column, name in enumerate(names) if name in _LABEL_NAMES]
    if len(named) == 1:
        return named[0]
    # The other end is then a corner of the image, which is nearly always blank.
    ends = table[:, [0, -1]]
    digits = (ends > 0).any(0) & ~(ends > 9).any(0)
    filled = np.count_nonzero(ends, axis=0)
    end = int(digits.argmax())
    if named or digits.sum() != 1 or filled[end] <= filled[1 - end]:
        raise SnnError(f"{path}: cannot tell which column is the label; name that one alone 'label' in a header row")
    return (0, _COLUMNS - 1)[end]


def _pixel_columns(names: list[str], label: int) -> list[int]:
    """The columns other than the label's. Where the header numbers them all, they are put in that order."""
    columns = [column for column in range(_COLUMNS) if column != label]
    numbered = {column: match for column, name in enumerate(names) if (match := _PIXEL_NAME.fullmatch(name))}
    if not numbered.keys() >= set(columns) or len({numbered[column][1] for column in columns}) > 1:
        return columns
    return sorted(columns, key=lambda column: (int(numbered[column][2]), int(numbered[column][3] or 0)))
