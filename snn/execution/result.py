"""What a simulation returns, and its folder on disk."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.graph.bundle import FILES as BUNDLE_FILES
from snn.model import Model, State
from snn.storage import OutputFolder, file_digest, read_json, write_arrays, write_json
from snn.storage.files import PathLike

RUN_FORMAT = 1
RUN_FILES = ("outputs.npz", "recording.npz", "metrics.json")


@dataclass(frozen=True, eq=False, repr=False)
class ExecutionResult:
    """Outputs and recordings by name, the state to continue from, and metrics that hold the execution protocol."""

    outputs: dict[str, Tensor]
    recordings: dict[str, Tensor]
    runtime_state: State
    metrics: dict[str, Any]
    model: Model

    def __repr__(self) -> str:
        outputs, recordings = ({k: tuple(v.shape) for k, v in part.items()} for part in self.files.values())
        return f"ExecutionResult(outputs={outputs}, recordings={recordings}, backend={self.metrics['backend']!r})"

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The weights that ran, by id, before any intervention."""
        return self.model.weights()

    @property
    def final_state(self) -> Mapping[str, Tensor]:
        """Each state variable after the last step, such as "h.voltage"."""
        return self.runtime_state.variables

    @property
    def files(self) -> dict[str, dict[str, Tensor]]:
        """The arrays of each NPZ file that `write` leaves."""
        return {"outputs.npz": self.outputs, "recording.npz": self.recordings}

    def write(self, out_dir: str | Path, *, overwrite: bool = False) -> Path:
        """Write outputs.npz, recording.npz and metrics.json, and the bundle if it has no folder of its own.

        The files are put in place together. metrics.json holds the digests of the two NPZ files.
        """
        sources = _paths([self.metrics["simulation"], self.metrics["execution_protocol"]])
        claim = simulation_folder(out_dir, overwrite=overwrite, sources=sources, with_bundle=self._bundle_in_memory)
        with claim as folder, folder.writing() as draft:
            self.write_draft(draft, folder.path)
        return folder.path

    def write_draft(self, draft: Path, out_dir: Path) -> None:
        """Write the run's files into `draft`, from where they will be moved to `out_dir`."""
        for name, tensors in self.files.items():
            write_arrays(draft / name, {key: value.cpu().numpy() for key, value in tensors.items()}, compress=True)
        digests = {name: file_digest(draft / name) for name in self.files}
        header = {"format": RUN_FORMAT, "out_dir": str(out_dir.resolve()), "files": digests}
        write_json(draft / "metrics.json", header | self.metrics)
        if self._bundle_in_memory:
            self.model.bundle.write(draft / "bundle")

    @property
    def _bundle_in_memory(self) -> bool:
        return self.metrics["simulation"]["bundle"]["kind"] == "memory"


def simulation_folder(
    out_dir: PathLike,
    *,
    overwrite: bool,
    sources: Iterable[PathLike | None],
    with_bundle: bool = False,
    state_name: str | None = None,
) -> OutputFolder:
    """The claim on a simulation's folder. `state_name` is a file in it that the user named for the final state."""
    root = Path(out_dir).resolve()

    def recognise(file: Path) -> bool:
        name = file.relative_to(root).as_posix()
        return name == state_name or _listed_in_metrics(root, name)

    names = [f"bundle/{name}" for name in BUNDLE_FILES] if with_bundle else []
    names += [glob.escape(state_name)] if state_name else []
    return OutputFolder(out_dir, [*names, *RUN_FILES], overwrite=overwrite, sources=sources, recognise=recognise)


def _listed_in_metrics(folder: Path, name: str) -> bool:
    """Whether the folder's metrics.json is that of a simulation, and accounts for the file `name`."""
    match read_json(folder / "metrics.json"):
        case {"files": dict(digests), "simulation": {"bundle": {"kind": kind}}}:
            if name.startswith("bundle/"):
                return kind == "memory"
            return name == "metrics.json" or digests.get(name) == file_digest(folder / name)
    return False


def _paths(record: Any) -> Iterator[str]:
    """The path of every file that a part of the metrics names as a source."""
    if isinstance(record, Mapping):
        if record.keys() >= {"path", "digest"}:
            yield record["path"]
        record = list(record.values())
    if isinstance(record, list):
        for part in record:
            yield from _paths(part)
