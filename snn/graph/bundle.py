"""A compiled network as data: in memory, as a folder, or inside a checkpoint."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn import __version__
from snn.errors import SnnError
from snn.graph.capabilities import check_capabilities, required_capabilities
from snn.graph.codec import Arrays, decode, digest, encode
from snn.graph.graph import Graph
from snn.graph.recipe import TrainSpec
from snn.graph.report import headline, markdown
from snn.storage import atomic_write, check_format, read_arrays, read_json, write_arrays, write_json
from snn.units import describe, in_unit, nearest_steps

FORMAT = 1
FILES = ("reports/summary.md", "arrays.npz", "training.json", "graph.json", "manifest.json")


@dataclass(frozen=True, repr=False)
class Bundle:
    """A graph and its optional training recipe. It holds no code, and no trained weights."""

    graph: Graph
    training: TrainSpec | None = None

    def __repr__(self) -> str:
        return f"Bundle({self.graph.name!r}: {headline(self.graph)})"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The format, the digests, and the capabilities that running the graph takes."""
        files = {"graph.json": self.graph.digest}
        if self.training:
            files["training.json"] = digest(self.training.to_json())
        return {
            "schema": f"snnfuse.bundle/v{FORMAT}",
            "format": FORMAT,
            "compiler": {"name": "snnfuse", "version": __version__},
            "graph_digest": self.graph.digest,
            "files": [{"path": path, "digest": value} for path, value in files.items()],
            "required_capabilities": required_capabilities(self.graph),
        }

    @property
    def diagnostics(self) -> tuple[str, ...]:
        """Each delay and duration that moved to a whole number of steps."""
        graph, dt = self.graph, self.graph.dt_ms
        found: list[tuple[str, Any, Any]] = [
            (f"delay of {k.id}", k.delay_ms, k.delay_steps) for k in graph.projections.values() if k.delay_ms
        ]
        for k in graph.projections.values():
            if k.delays and isinstance(times := k.delays.times, np.ndarray):
                found.append((f"delay of {k.id}", times, k.delays.whole_steps(times, dt)))
        durations = [(op.id, op.duration_s * 1000) for op in graph.operations.values() if op.duration_s]
        for name, (stimulus, _) in graph.stimuli.items():
            for edge in ("start", "stop") if stimulus.stop else ("start",):
                time = in_unit(getattr(stimulus, edge), "ms", name)
                found.append((f"{edge} of {name}", time, nearest_steps(time, dt)))
        found += [(f"duration of {name}", duration, nearest_steps(duration, dt)) for name, duration in durations]
        models: list[tuple[str, Any]] = [(p.id, p.neuron) for p in graph.populations.values()]
        for owner, model in models + [(k.id, k.synapse) for k in graph.projections.values()]:
            for name in (name for name, rule in model.rules.items() if rule.steps):
                found.append((f"{name} of {owner}", model.value(name), nearest_steps(model.value(name), dt)))

        def shown(values: Any) -> str:
            return describe(values if np.ndim(values) else float(values))

        return tuple(
            f"{what}: {shown(declared)} ms runs as {shown(steps * dt)} ms"
            for what, declared, steps in found
            if not np.allclose(declared, steps * dt, rtol=1e-6, atol=0)
        )

    def report(self) -> str:
        """The bundle as Markdown."""
        elements = self.manifest["required_capabilities"]["elements"]
        recipe = self.training.to_json() if self.training else {}
        lists = {
            "Rounded to whole steps": self.diagnostics,
            "Training": [
                f"{name}: {json.dumps(value)}" for name, value in recipe.items() if value and name != "format"
            ],
            "Required capabilities": sorted({feature for entry in elements for feature in entry["features"]}),
        }
        return markdown(self.graph, lists)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Writes the bundle as a folder, atomically. It may replace a bundle, and nothing else."""
        folder = Path(path)
        if folder.exists() and not _replaceable(folder):
            raise SnnError(f"{folder} holds something other than a bundle; choose another folder")
        documents, arrays = self._contents()
        with atomic_write(folder) as draft:
            (draft / "reports").mkdir(parents=True)
            for name, data in documents.items():
                write_json(draft / name, data)
            if arrays:
                write_arrays(draft / "arrays.npz", arrays, compress=True)
            (draft / "reports" / "summary.md").write_text(self.report(), encoding="utf-8")
        return folder

    def to_payload(self) -> dict[str, Any]:
        """The bundle as text and tensors, which `torch.load(weights_only=True)` accepts."""
        documents, arrays = self._contents()
        return {"documents": json.dumps(documents), "arrays": {key: torch.tensor(a) for key, a in arrays.items()}}

    @classmethod
    def from_payload(cls, payload: dict[str, Any]) -> "Bundle":
        """The bundle that `to_payload` described."""
        with _naming("the stored bundle"):
            documents = json.loads(payload["documents"])
            _check_manifest(documents["manifest.json"])
            return _assemble(documents, {key: array.cpu().numpy() for key, array in payload["arrays"].items()})

    def _contents(self) -> tuple[dict[str, Any], Arrays]:
        data, arrays = encode(self.graph)
        recipe = {"training.json": self.training.to_json()} if self.training else {}
        return {"manifest.json": self.manifest, "graph.json": data, **recipe}, arrays


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Reads a bundle folder, checking its format, capabilities and digests. It imports and runs nothing."""
    folder = Path(path)
    if not (folder / "manifest.json").is_file():
        raise SnnError(f"{folder} is not a bundle: expected a folder with a manifest.json, as bundle.write() leaves")
    with _naming(f"bundle {folder}"):
        documents = {"manifest.json": read_json(folder / "manifest.json")}
        _check_manifest(documents["manifest.json"])
        documents |= {
            name: read_json(folder / name) for name in ("graph.json", "training.json") if (folder / name).exists()
        }
        return _assemble(documents, read_arrays(folder / "arrays.npz") if (folder / "arrays.npz").exists() else {})


def _replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if not any(folder.iterdir()):
        return True
    manifest = folder / "manifest.json"
    ours = manifest.is_file() and b"snnfuse.bundle/" in manifest.read_bytes()
    return ours and all(entry.relative_to(folder).as_posix() in (*FILES, "reports") for entry in folder.rglob("*"))


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except SnnError as error:
        raise SnnError(f"{what}: {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SnnError(f"{what} is altered or incomplete ({type(error).__name__}: {error})") from error


def _check_manifest(manifest: dict[str, Any]) -> None:
    check_format("manifest.json", manifest.get("format"), FORMAT)
    if manifest["schema"] != f"snnfuse.bundle/v{manifest['format']}":
        raise SnnError(f"manifest.json has schema {manifest['schema']!r}; this release reads snnfuse.bundle/v{FORMAT}")
    check_capabilities(manifest["required_capabilities"])


def _assemble(documents: dict[str, Any], arrays: Arrays) -> Bundle:
    manifest = documents["manifest.json"]
    listed = {entry["path"]: entry["digest"] for entry in manifest["files"]}
    for name in sorted({*listed, *documents} - {"manifest.json"}):
        if name not in documents:
            raise SnnError(f"{name} is missing")
        if digest(documents[name]) != listed.get(name):
            raise SnnError(f"{name} is altered: it does not match its digest in manifest.json")
    if manifest["graph_digest"] != listed["graph.json"]:
        raise SnnError("manifest.json is altered: its graph_digest is not that of graph.json")
    graph = decode(documents["graph.json"], arrays)
    check_capabilities(required_capabilities(graph))
    recipe = documents.get("training.json")
    return Bundle(graph, TrainSpec.from_json(recipe).resolve(graph) if recipe else None)
