"""Reads the rows of a CSV file."""

import csv
import io
from collections.abc import Iterator
from itertools import chain

from snn.errors import SnnError
from snn.storage.compressed import open_unpacked
from snn.storage.files import PathLike


def read_csv_rows(path: PathLike) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of every row that is not blank, without any empty cells at its end.

    The file is UTF-8, and may be gzipped or zipped. Its first row sets the separator: a tab, a semicolon or a comma.
    """
    with open_unpacked(path) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as text:
        try:
            start, first = next(((index, line) for index, line in enumerate(text) if line.strip()), (0, ""))
            separator = next((mark for mark in "\t;" if mark in first), ",")
            rows = csv.reader(chain([first], text), delimiter=separator, skipinitialspace=True)
            for cells in rows:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield start + rows.line_num, cells
        except UnicodeDecodeError:
            raise SnnError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from None
        except csv.Error as error:
            raise SnnError(f"{path}, line {start + rows.line_num}: not valid CSV ({error})") from None
