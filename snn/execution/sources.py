"""Loads the bundle, weights and state that a request names, with a record of where each came from."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from snn.errors import SnnError
from snn.graph import Bundle, load_bundle
from snn.inputs.protocol import file_source
from snn.model import State, load_runtime_state
from snn.storage import file_digest, read_checkpoint, read_json


class Loaded(NamedTuple):
    bundle: Bundle
    weights: dict[str, Tensor] | None
    sources: dict[str, Any]
    protocol: dict[str, Any]
    """The execution protocol that the weights were trained under; empty without a checkpoint."""


def load_network(bundle: Bundle | str | Path | None, checkpoint: str | Path | None) -> Loaded:
    """A bundle and a checkpoint's weights. Either may be left out; together, they must have the same graph."""
    for path in (Path(path) for path in (bundle, checkpoint) if isinstance(path, str | Path)):
        if (found := sorted(map(str, path.glob("*.ckpt")))) and not (path / "manifest.json").exists():
            raise SnnError(f"{path} is a training run's folder; give a checkpoint from it: {' or '.join(found)}")
    if isinstance(bundle, str | Path) and Path(bundle).suffix == ".ckpt":
        raise SnnError(f"{bundle} is a checkpoint, not a bundle; pass it as checkpoint= or --load-weights")
    stored = None if checkpoint is None else read_checkpoint(checkpoint)["snnfuse"]
    trained = None if stored is None else Bundle.from_payload(stored["bundle"])
    if isinstance(bundle, Bundle):
        source = {"kind": "memory"}
    elif isinstance(bundle, str | Path):
        source, bundle = {"kind": "file", "path": str(Path(bundle).resolve())}, load_bundle(bundle)
    elif bundle is None and trained is not None:
        bundle, source = trained, {"kind": "checkpoint"}
    else:
        raise SnnError(
            f"expected a bundle (from snn.compile, or its folder) or a checkpoint, got {type(bundle).__name__}"
        )
    if trained is not None and trained.graph != bundle.graph:
        raise SnnError(
            f"checkpoint {checkpoint} was trained on another graph: its graph digest is {trained.graph.digest}, "
            f"and the bundle's is {bundle.graph.digest}; leave the bundle out to use the checkpoint's own"
        )
    sources = {
        "bundle": {**source, "graph_digest": bundle.graph.digest},
        "checkpoint": None if checkpoint is None else file_source(checkpoint),
    }
    return Loaded(bundle, stored and stored["weights"], sources, stored["protocol"] if stored else {})


def load_state(state: State | str | Path | None) -> tuple[State | None, dict[str, Any] | None]:
    if state is None:
        return None, None
    if isinstance(state, State):
        return state, {"kind": "memory"}
    if not isinstance(state, str | Path):
        raise SnnError(f"runtime_state must be a result's .runtime_state or a file, got {type(state).__name__}")
    return load_runtime_state(state), file_source(state)


def checked_run_file(path: Path, name: str, absent: str) -> Path:
    """`path` itself or, if that is a simulation's folder, its file `name`, which must have the recorded digest.

    `absent` says what a run without that file did, as in "kept no spike times".
    """
    if not path.is_dir():
        return path
    match read_json(path / "metrics.json"):
        case {"files": dict(digests)} if name in digests:
            if file_digest(path / name) != digests[name]:
                raise SnnError(f"{path / name} was altered after the run: its digest is not the recorded one")
            return path / name
    raise SnnError(f"the run in {path} {absent}")
