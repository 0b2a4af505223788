"""What a simulation returns, and its folder on disk."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.model import Model, State
from snn.storage import atomic_write, claim_out_dir, file_digest, write_arrays, write_json

RUN_FORMAT = 1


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

        Every file is complete before the first is put in place. metrics.json goes last and holds the others' digests.
        """
        folder = claim_out_dir(out_dir, overwrite)
        with ExitStack() as stack:
            record, digests = stack.enter_context(atomic_write(folder / "metrics.json")), {}
            for name, tensors in self.files.items():
                draft = stack.enter_context(atomic_write(folder / name))
                write_arrays(draft, {key: value.cpu().numpy() for key, value in tensors.items()}, compress=True)
                digests[name] = file_digest(draft)
            write_json(
                record, {"format": RUN_FORMAT, "out_dir": str(folder.resolve()), "files": digests} | self.metrics
            )
            if self.metrics["simulation"]["bundle"]["kind"] == "memory":
                self.model.bundle.write(folder / "bundle")
        return folder
