"""Pictures in an output folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from snn.storage import OutputFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_figures(folder: OutputFolder, figures: Mapping[str, "Figure"], dpi: int) -> list[Path]:
    """Put figures in a claimed folder together, by file name, and return their paths."""
    with folder.writing() as draft:
        for name, figure in figures.items():
            figure.savefig(draft / name, dpi=dpi)
    return [folder.path / name for name in figures]


def made_by_matplotlib(file: Path) -> bool:
    """Whether a PNG, PDF or SVG file names Matplotlib as its maker. The pictures of release 0.1 have no other mark."""
    return b"Matplotlib" in file.read_bytes()
