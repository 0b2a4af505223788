"""What a simulation returns, and its folder on disk."""

import glob
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from snn.execution.given import GIVEN_FILES, Given
from snn.execution.spike_file import SPIKE_FILE, spike_arrays
from snn.execution.weight_file import WEIGHT_FILE, weight_arrays
from snn.graph.bundle import FILES as BUNDLE_FILES
from snn.model import Model, SpikeTimes, State, WeightSamples
from snn.storage import OutputFolder, file_digest, protocol_facts, provenance, read_json, write_arrays, write_json
from snn.storage.files import PathLike

RUN_FORMAT = 1
OPTIONAL_FILES = (SPIKE_FILE, WEIGHT_FILE, *GIVEN_FILES)
RUN_FILES = ("outputs.npz", "recording.npz", *OPTIONAL_FILES, "metrics.json")


@dataclass(frozen=True, eq=False, repr=False)
class ExecutionResult:
    """Outputs and recordings by name, the state to continue from, and metrics that hold the execution protocol."""

    outputs: dict[str, Tensor]
    recordings: dict[str, Tensor]
    runtime_state: State
    metrics: dict[str, Any]
    model: Model
    spike_times: dict[str, SpikeTimes] = field(default_factory=dict)
    """The spikes of each population in `ExecutionSpec.spike_times`, as events."""
    weights: dict[str, WeightSamples] = field(default_factory=dict)
    """With `ExecutionSpec.weights_every`, those of the plastic projections over time, by the id of the parameter."""
    _given: Given = field(default_factory=Given)

    def __repr__(self) -> str:
        outputs, recordings = ({k: tuple(v.shape) for k, v in part.items()} for part in self.files.values())
        spikes = f"spike_times={list(self.spike_times)}, " if self.spike_times else ""
        weights = f"weights={list(self.weights)}, " if self.weights else ""
        backend = self.metrics["backend"]
        return f"ExecutionResult(outputs={outputs}, recordings={recordings}, {spikes}{weights}backend={backend!r})"

    @property
    def parameters(self) -> dict[str, Tensor]:
        """A copy of the weights that the run started from, by id, before any intervention."""
        return self.model.weights()

    @property
    def final_state(self) -> Mapping[str, Tensor]:
        """Each state variable after the last step, such as "h.voltage"."""
        return self.runtime_state.variables

    def learned_model(self, sample: int | None = None) -> Model:
        """A new model whose own weights are those that plasticity left. A batch needs `sample`.

        Its `save` writes a file for `ExecutionSpec.checkpoint` and `snn sim --load-weights`.
        """
        model = Model(self.model.bundle, self.model.seed).to(self.metrics["device"]).eval()
        model.load_weights(self.parameters)
        model.adopt_weights(self.runtime_state, sample)
        return model

    @property
    def files(self) -> dict[str, dict[str, Tensor]]:
        """The tensors of the two NPZ files that `write` always leaves."""
        return {"outputs.npz": self.outputs, "recording.npz": self.recordings}

    def write(self, out_dir: str | Path, *, overwrite: bool = False) -> Path:
        """Write outputs.npz, recording.npz and metrics.json, and the bundle if it has no folder of its own.

        Any spike times go in spike_times.npz, and weights over time in weights.npz. Inputs and a starting state that
        were given in memory are stored too, so that the run can be replayed. The files are put in place together, and
        metrics.json holds the digests of the NPZ files and the run's provenance.
        """
        sources = _paths([self.metrics["simulation"], self.metrics["execution_protocol"]])
        claim = simulation_folder(
            out_dir,
            overwrite=overwrite,
            sources=sources,
            with_bundle=self._bundle_in_memory,
            optional=[*self._given.files, *optional_results(self.spike_times, self.weights)],
        )
        with claim as folder, folder.writing() as draft:
            self.write_draft(draft, folder.path)
        return folder.path

    def write_draft(self, draft: Path, out_dir: Path) -> None:
        """Write the run's files into `draft`, from where they will be moved to `out_dir`."""
        digests = {}
        for name, arrays in self._stored_arrays():
            write_arrays(draft / name, arrays, compress=True)
            digests[name] = file_digest(draft / name)
        self._given.write(draft)
        given = {name: {"path": name, "digest": file_digest(draft / name)} for name in self._given.files}
        digests |= {name: source["digest"] for name, source in given.items()}
        facts = run_facts(self.metrics)
        facts["data"] = {name.removesuffix(".npz").replace("_", " "): x for name, x in given.items()} | facts["data"]
        header = {
            "format": RUN_FORMAT,
            "out_dir": str(out_dir.resolve()),
            "files": digests,
            "provenance": provenance(**facts),
        }
        write_json(draft / "metrics.json", header | self.metrics)
        if self._bundle_in_memory:
            self.model.bundle.write(draft / "bundle")

    def _stored_arrays(self) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        for name, tensors in self.files.items():
            yield name, {key: value.cpu().numpy() for key, value in tensors.items()}
        if self.spike_times:
            yield SPIKE_FILE, spike_arrays(self.spike_times)
        if self.weights:
            yield WEIGHT_FILE, weight_arrays(self.weights)

    @property
    def _bundle_in_memory(self) -> bool:
        return self.metrics["simulation"]["bundle"]["kind"] == "memory"


def optional_results(spike_times: Any, weights: Any) -> list[str]:
    """The files of a run that keeps spike times, weights over time, both or neither."""
    return [name for name, kept in ((SPIKE_FILE, spike_times), (WEIGHT_FILE, weights)) if kept]


def run_facts(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The seeds, step and source files in a simulation's metrics, as the arguments of `provenance`."""
    facts, request = protocol_facts(metrics["execution_protocol"]), metrics["simulation"]
    for index, change in enumerate(request["interventions"]):
        if "seed" in change:
            facts["seeds"][f"intervention {index}"] = change["seed"]
    facts["data"] |= {key: request[key] for key in ("checkpoint", "runtime_state") if "digest" in (request[key] or {})}
    return facts


def simulation_folder(
    out_dir: PathLike,
    *,
    overwrite: bool,
    sources: Iterable[PathLike | None],
    with_bundle: bool = False,
    optional: Collection[str] = (),
    named: Collection[str] = (),
) -> OutputFolder:
    """The claim on a simulation's folder.

    Args:
        optional: Those of `OPTIONAL_FILES` that the run writes.
        named: Files in the folder that the user named, for the final state or weights.
    """
    root = Path(out_dir).resolve()

    def recognise(file: Path) -> bool:
        name = file.relative_to(root).as_posix()
        return name in named or _listed_in_metrics(root, name)

    names = [f"bundle/{name}" for name in BUNDLE_FILES] if with_bundle else []
    names += map(glob.escape, named)
    # A pattern claims only a file that snnfuse wrote. So a run without an optional file clears an earlier run's, and is
    # not refused because of a user's own file of that name.
    unused = set(OPTIONAL_FILES) - set(optional)
    names += [f"[{name[0]}]{name[1:]}" if name in unused else name for name in RUN_FILES]
    return OutputFolder(out_dir, names, overwrite=overwrite, sources=sources, recognise=recognise)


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
