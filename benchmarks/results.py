"""Benchmark rows, the machine that they came from, and their JSON file."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Self

from benchmarks.systems import OURS, SYSTEMS

FORMAT = 1
_PACKAGES = ("torch", "triton", "numba", "numpy", "jax", "spikingjelly", "snntorch", "snnlab", "brian2", "dcls")
_VARIANTS = {
    "bfloat16": "bfloat16 autocast",
    "float32": "float32 input",
    "graph": "CUDA graph",
    "layers": "snn.nn layers",
    "remat": "checkpointed",
    "serial": "one thread",
}


@dataclass(frozen=True)
class Row:
    workload: str
    mode: str
    system: str
    variant: str = ""
    """How the configuration differs from the system's default. Commas part several options."""
    status: str = "ok"
    """ok, skipped, failed, or disagrees (timed, but left out of every comparison)."""
    note: str = ""
    median_ms: float | None = None
    quartiles_ms: tuple[float, float] | None = None
    repeats: int = 0
    first_call_s: float | None = None
    peak_mb: float | None = None
    loss: float | None = None
    gradient_norms: dict[str, float] = field(default_factory=dict)
    checked_against: str | None = None
    loss_error: float | None = None
    gradient_error: float | None = None
    rates_hz: dict[str, float] = field(default_factory=dict)
    imports_mb: float | None = None
    """Where `peak_mb` is that of a whole process: how much of it the imports took."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.workload, self.mode, self.system, self.variant

    @property
    def label(self) -> str:
        options = (_VARIANTS.get(option, option) for option in self.variant.split(", ") if option)
        return ", ".join([SYSTEMS[self.system].label, *options])


@dataclass(frozen=True)
class Machine:
    device: str
    cpu: str
    gpu: str | None
    threads: int
    jobs: int
    versions: dict[str, str]

    @classmethod
    def here(cls, device: str, threads: int, jobs: int, packages: tuple[str, ...] = _PACKAGES) -> Self:
        import torch

        import snn

        cpu, versions = platform.processor(), {"snnfuse": snn.__version__, "python": platform.python_version()}
        with suppress(OSError, IndexError):
            cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return cls(device, cpu, torch.cuda.get_device_name() if device == "cuda" else None, threads, jobs, versions)

    @property
    def title(self) -> str:
        return self.gpu or f"{self.cpu}, {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass(frozen=True)
class Results:
    machine: Machine
    workloads: dict[str, str]
    """A description of each, by name."""
    rows: list[Row] = field(default_factory=list)

    def put(self, row: Row) -> None:
        """Add `row`, in the place of an earlier measurement of the same thing if there is one."""
        place = next((i for i, old in enumerate(self.rows) if old.key == row.key), len(self.rows))
        self.rows[place : place + 1] = [row]

    def timed(self, workload: str, mode: str) -> list[Row]:
        """The rows that may be compared, fastest first."""
        rows = (row for row in self.rows if (row.workload, row.mode, row.status) == (workload, mode, "ok"))
        return sorted(rows, key=lambda row: row.median_ms)

    def ours(self, workload: str, mode: str, variant: str = "") -> Row | None:
        return next((row for row in self.timed(workload, mode) if (row.system, row.variant) == (OURS, variant)), None)

    def fastest_peer(self, workload: str, mode: str) -> Row | None:
        return next((row for row in self.timed(workload, mode) if row.system != OURS), None)

    def speedup(self, workload: str, mode: str, variant: str = "") -> float | None:
        ours, peer = self.ours(workload, mode, variant), self.fastest_peer(workload, mode)
        return peer.median_ms / ours.median_ms if ours and peer else None

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        data = json.loads(path.read_text())
        if data["format"] > FORMAT:
            raise ValueError(f"{path} has format {data['format']}; this release reads up to {FORMAT}")
        return cls(Machine(**data["machine"]), data["workloads"], [Row(**row) for row in data["rows"]])

    @classmethod
    def resume(cls, path: Path, machine: Machine) -> Self:
        """The results at `path`, if there are any, for more rows from `machine` to join."""
        if not path.exists():
            return cls(machine, {})
        results = cls.read(path)
        if replace(results.machine, versions=machine.versions) != machine:
            raise ValueError(f"{path} is from {results.machine.title}, so rows from {machine.title} cannot join it")
        results.machine.versions.update(machine.versions)
        return results
