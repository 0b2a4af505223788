"""MNIST in CSV files, as people and programs save them."""

import gzip
import zipfile

import numpy as np
import pytest

import snn
from snn.training.convert import read_mnist

PIXELS = np.random.default_rng(0).integers(256, size=(6, 784))
PIXELS[:, [0, -1]] = 0
LABELS = np.array([7, 0, 9, 3, 1, 4])
NAMES = [f"pixel{i}" for i in range(784)]


def rows(labels=LABELS, pixels=PIXELS, at=0, header=True):
    table = [[str(cell) for cell in row] for row in np.insert(pixels, at, labels, axis=1)]
    return [[*NAMES[:at], "label", *NAMES[at:]], *table] if header else table


def text(table, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in table)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_mnist(tmp_path / "m.csv")["train"]

    return read


def assert_holds(samples, labels=LABELS, pixels=PIXELS):
    np.testing.assert_array_equal(samples.labels, labels)
    np.testing.assert_allclose(samples.features, pixels / 255, rtol=1e-6)


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize("trailing", [0, 2])
@pytest.mark.parametrize(("at", "header"), [(0, True), (0, False), (784, False)])
def test_any_separator_works_and_may_end_a_row(read, separator, trailing, at, header):
    assert_holds(read(text(rows(at=at, header=header), separator, separator * trailing + "\r\n")))


SPELLINGS = {
    "quoted": text([f'"{cell}"' for cell in row] for row in rows()),
    "blank rows": "\n" + text(rows(), ";", "\n;;;\n\n"),
    "old Mac line ends": text(rows(), end="\r"),
    "numbered columns": text([map(str, range(785)), *rows(header=False)]),
    "unknown names": text([["Ziffer", *NAMES], *rows(header=False)]),
    "one name for all pixels": text([["label", *["pixel"] * 784], *rows(header=False)]),
    "row numbers": text([str(i - 1) if i else "", *row] for i, row in enumerate(rows())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_samples(read, spelling):
    assert_holds(read(SPELLINGS[spelling]))


@pytest.mark.parametrize(("at", "name"), [(0, "label"), (0, "# label"), (300, " Label "), (784, "class")])
def test_the_header_names_the_label_column_whatever_the_values_suggest(read, at, name):
    pixels = PIXELS.copy()
    pixels[2, [0, -1]] = 3
    table = rows(LABELS + 1, pixels, at)
    table[0][at] = name
    assert_holds(read(text(table)), LABELS + 1, pixels)


@pytest.mark.parametrize("names", [NAMES, [f"{row}x{column}" for row in range(1, 29) for column in range(1, 29)]])
def test_columns_sorted_by_name_return_to_the_order_of_their_numbers(read, names):
    table = np.array([["label", *names], *rows(header=False)])
    assert_holds(read(text(table[:, np.argsort(table[0])])))


def test_a_faint_corner_is_not_taken_for_the_label(read):
    pixels = PIXELS.copy()
    pixels[2, -1] = 3
    with pytest.raises(snn.SnnError, match="cannot tell which column is the label"):
        read(text(rows(LABELS + 1, pixels, header=False)))


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, "#N/A", "'#N/A' is not a number"),
        (0, "seven", "'seven' is not a number"),
        (0, "", "'' is not a number"),
        (0, "NaN", "expected a label.*nan"),
        (0, "2.5", "expected a label.*2.5"),
        (40, "NA", "'NA' is not a number"),
        (40, "256", "expected a pixel.*256"),
    ],
)
def test_a_faulty_row_is_named_and_never_dropped_or_taken_for_a_header(read, row, column, cell, message):
    table = rows(header=False)
    table[row][column] = cell
    with pytest.raises(snn.SnnError, match=f"line {row + 2}, column {column + 1}: {message}"):
        read("\n" + text(table))


FAULTS = {
    "missing first image": (text([["NA"] * 785, *rows(header=False)]), "line 1, column 1: 'NA'"),
    "second header": (text(rows() * 2), "line 8, column 1: 'label'"),
    "empty last label": (text(rows(at=784)) + "0," * 784, "line 8: .*got 784 columns"),
    "title": ("My digits\n" + text(rows()), "line 1: .*starting with 'My digits'"),
    "open quote": (text(rows()) + '"' + text(rows()) * 10, "line .*not valid CSV"),
    "header alone": (text(rows()[:1]), "no images"),
    "empty": ("", "no images"),
    "two labels": (text([["label", *NAMES[1:], "class"], *rows(header=False)]), "cannot tell"),
    "scaled": (text(rows(pixels=PIXELS // 200)), "none is above 1"),
    "UTF-16": (text(rows()).encode("utf-16"), "not UTF-8"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_other_faults_are_named(read, fault):
    content, message = FAULTS[fault]
    with pytest.raises(snn.SnnError, match=message):
        read(content)


def test_a_compressed_table_is_read_within_the_size_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "m.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m.csv", text(rows()))
    assert_holds(read_mnist(tmp_path / "m.csv.zip")["train"])
    (tmp_path / "m.csv.gz").write_bytes(gzip.compress(text(rows()).encode()))
    monkeypatch.setenv("SNN_MAX_GIB", str(10_000 / 2**30))
    with pytest.raises(snn.SnnError, match=r"up to line 5.*limit"):
        read_mnist(tmp_path / "m.csv.gz")
