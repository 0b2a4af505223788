"""The benchmark's seven datasets, and the names that their arrays are filed under."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from snn.errors import SnnError
from snn.settings import whole_number

BIN_WIDTHS_MS = (5, 20)
FORWARD_MS = 200
Phase = Literal["val", "test"]
CUSTOM = "custom"
"""The dataset name for trials from outside the benchmark. They may have any whole bin width."""


@dataclass(frozen=True)
class Dataset:
    """How trials are cut from a recording. Times are milliseconds."""

    event: str
    window: tuple[int, int]
    behavior: str | None
    """The time series to decode. Without one, the task is interval timing and behaviour is per trial."""
    lag: int = 0
    conditions: tuple[str, ...] = ()
    psth_sigma: int = 0
    inputs_overlap: bool = False
    targets_overlap: bool = False
    decode_by: str | None = None
    """A 0-or-1 trial column. Each value gets its own decoder."""
    scaling_label: str | None = None
    """The prefix of this dataset's scores in the pooled scaling result."""

    @property
    def timing(self) -> bool:
        return self.behavior is None

    def bins(self, bin_ms: int) -> int:
        return (self.window[1] - self.window[0]) // bin_ms


_MAZE = Dataset("move_onset_time", (-250, 450), "hand_vel", 100, ("trial_type", "trial_version"), psth_sigma=70)
_SCALED_MAZE = replace(_MAZE, lag=120, psth_sigma=50)

DATASETS = {
    "mc_maze": _MAZE,
    "mc_rtt": Dataset("start_time", (0, 600), "finger_vel", 140, inputs_overlap=True, targets_overlap=True),
    "area2_bump": Dataset(
        "move_onset_time",
        (-100, 500),
        "hand_vel",
        lag=-20,
        conditions=("cond_dir", "ctr_hold_bump"),
        psth_sigma=40,
        targets_overlap=True,
        decode_by="ctr_hold_bump",
    ),
    "dmfc_rsg": Dataset(
        "go_time",
        (-1500, 0),
        None,
        conditions=("is_eye", "theta", "is_short", "ts"),
        psth_sigma=70,
        inputs_overlap=True,
    ),
    "mc_maze_large": replace(_SCALED_MAZE, scaling_label="[500] "),
    "mc_maze_medium": replace(_SCALED_MAZE, scaling_label="[250] "),
    "mc_maze_small": replace(_SCALED_MAZE, scaling_label="[100] "),
}
NAMES = (*DATASETS, CUSTOM)


@dataclass(frozen=True)
class BinnedDataset:
    """A dataset at one bin width. As text, it is the HDF5 group that holds its target or submission."""

    name: str
    bin_ms: int = 5

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise SnnError(f"unknown dataset {self.name!r}; expected one of {', '.join(NAMES)}")
        object.__setattr__(self, "bin_ms", whole_number(self.bin_ms, "the bin width in ms"))
        if self.name != CUSTOM and self.bin_ms not in BIN_WIDTHS_MS:
            raise SnnError(f"{str(self)!r}: {self.name} is scored at a bin width of 5 or 20 ms, not {self.bin_ms}")

    def __str__(self) -> str:
        return self.name if self.bin_ms == 5 else f"{self.name}_{self.bin_ms}"

    @classmethod
    def parse(cls, group: str) -> "BinnedDataset":
        match = re.fullmatch(r"(.*)_([1-9][0-9]{0,5})", group)
        if match is None or match[1] not in NAMES:
            return cls(group)
        if match[2] == "5":
            raise SnnError(f"{group!r}: at 5 ms the group has no suffix; name it {match[1]!r}")
        return cls(match[1], int(match[2]))

    @property
    def rank(self) -> tuple[int, int]:
        """Sorts datasets into the official scoring order."""
        return NAMES.index(self.name), self.bin_ms

    @property
    def timing(self) -> bool:
        return self.name in DATASETS and DATASETS[self.name].timing
