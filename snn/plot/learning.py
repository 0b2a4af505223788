"""Pictures of training: learning curves and the confusion matrix."""

from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from snn.errors import SnnError
from snn.plot.canvas import axes, legend, plain
from snn.plot.signals import as_array
from snn.storage.tables import read_csv_rows

_MOST_NUMBERED_CLASSES = 20  # beyond this, a count no longer fits in its square


def _read_curves(path: Path) -> dict[str, dict[float, float]]:
    """Each column of a Lightning CSV log as {epochs completed: the mean of that epoch's rows}."""
    if not path.is_file():
        raise SnnError(f"{path} does not exist; expected a training run's folder or its metrics.csv")
    values: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    rows = read_csv_rows(path)
    _, names = next(rows, (0, list[str]()))
    if "epoch" not in names:
        raise SnnError(f"{path} has no 'epoch' column; its columns are {names}")
    for line, cells in rows:
        try:
            # A row may stop short of the last columns, but may not pass them.
            row = {name: float(cell) for name, cell in zip(names[: len(cells)], cells, strict=True) if cell}
        except ValueError:
            raise SnnError(f"{path}, line {line}: expected one number for each column") from None
        for name, value in row.items():
            if "epoch" in row and name not in ("epoch", "step"):
                values[name][row["epoch"] + 1].append(value)
    return {name: {epoch: fmean(curve[epoch]) for epoch in sorted(curve)} for name, curve in values.items()}


def learning_curves(
    csv_or_run_dir: str | PathLike[str], *, metrics: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Losses against epochs, and accuracies (dashed) on a second scale. `metrics` names other columns to draw."""
    if not isinstance(csv_or_run_dir, str | PathLike):
        raise SnnError(f"expected a training run's out_dir or its metrics.csv, got {type(csv_or_run_dir).__name__}")
    path = Path(csv_or_run_dir)
    path = path / "metrics.csv" if path.is_dir() else path
    curves = _read_curves(path)
    logged = [name for name in curves if name.endswith(("loss", "accuracy")) and not name.startswith("test")]
    names = sorted(logged) if metrics is None else [metrics] if isinstance(metrics, str) else list(metrics)
    if not names or not set(names) <= set(curves):
        raise SnnError(f"{path} has values for {sorted(curves)}; expected {names or 'a loss or an accuracy'}")
    ax = axes(ax, (6.4, 4))
    accuracies = [name for name in names if name.endswith("accuracy")]
    others = [name for name in names if name not in accuracies]
    right: Any = ax.twinx() if accuracies and others else ax
    lines = []
    for i, name in enumerate(others + accuracies):
        on, style = (right, "--") if name in accuracies else (ax, "-")
        marker = "." if len(curves[name]) <= 50 else ""
        lines.append((on.plot(list(curves[name]), list(curves[name].values()), f"C{i % 10}{marker}{style}")[0], name))
    ax.set(xlabel="Epoch", ylabel="Loss" if all(name.endswith("loss") for name in others) else "Value")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if accuracies:
        right.set_ylabel("Accuracy")
        right.yaxis.set_major_formatter(PercentFormatter(1))
    legend(ax, lines)
    return ax


def confusion_matrix(matrix: Any, *, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """`matrix[true, predicted]`, as scikit-learn and torchmetrics give it, coloured by share of the true class."""
    counts = as_array(matrix)
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1] or not counts.size or not (counts >= 0).all():
        raise SnnError(f"a confusion matrix must be square and not negative; got shape {counts.shape}")
    if labels is not None and len(labels) != len(counts):
        raise SnnError(f"expected {len(counts)} labels, one for each class; got {len(labels)}")
    ax = axes(ax, (5.6, 4.6))
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="Share of the true class", format=PercentFormatter(1))
    if len(counts) <= _MOST_NUMBERED_CLASSES or labels is not None:
        names = [plain(label) for label in (range(len(counts)) if labels is None else labels)]
        ax.set_xticks(range(len(counts)), names, rotation=90 if max(map(len, names)) > 3 else 0)
        ax.set_yticks(range(len(counts)), names)
    if len(counts) <= _MOST_NUMBERED_CLASSES:
        for row, column in zip(*np.nonzero(counts), strict=True):
            count = counts[row, column]
            ax.text(
                column,
                row,
                f"{count:.0f}" if count == round(count) else f"{count:.2f}",
                color="white" if shares[row, column] > 0.6 else "black",
                fontsize=8 if len(counts) <= 12 else 6,
                ha="center",
                va="center",
            )
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax
