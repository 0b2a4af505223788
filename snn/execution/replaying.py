"""Rerun a stored simulation from its record, and compare."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.execution.given import INPUT_FILES, STATE_FILE, is_file_source
from snn.execution.result import RUN_FORMAT, ExecutionResult
from snn.execution.simulation import simulate
from snn.execution.sources import load_network
from snn.execution.spec import ExecutionSpec
from snn.execution.spike_file import SPIKE_FILE, load_spike_times
from snn.execution.weight_file import WEIGHT_FILE, load_weight_samples
from snn.graph import Graph
from snn.graph.codec import first_difference
from snn.inputs import (
    DatasetEncoder,
    DatasetSnapshotBinding,
    PoissonInputBinding,
    load_dense_array_bindings,
    load_event_stream_bindings,
)
from snn.inputs.protocol import PROTOCOL_SCHEMA
from snn.model import SpikeTimes
from snn.storage import check_format, file_digest, read_arrays, read_json
from snn.units import ms


@dataclass(frozen=True, eq=False)
class Replay:
    """A rerun, and a line for each array or protocol field that is not as stored."""

    result: ExecutionResult
    differences: tuple[str, ...]

    @property
    def identical(self) -> bool:
        return not self.differences


@dataclass(frozen=True)
class _Finder:
    """Finds what a run used: where it was or, if the run has moved, at the same place relative to the run."""

    run_dir: Path
    original_dir: str
    digests: dict[str, str]
    """Of the files in the run's own folder."""

    def find_own(self, what: str, name: str) -> Path:
        """A file in the run's own folder, which travels with it."""
        if not (file := self.run_dir / name).is_file():
            raise SnnError(f"{what} is missing: the run stored it as {file}")
        if (digest := file_digest(file)) != self.digests[name]:
            raise SnnError(
                f"{what} was altered after the run: {file} has the digest {digest}, not {self.digests[name]}"
            )
        return file

    def find_given(self, what: str, source: dict[str, Any], name: str) -> Path:
        """The file of an input or a state. If it was given in memory, that is the run's own file `name`."""
        if is_file_source(source):
            return self.find(what, source)
        if name not in self.digests:
            raise SnnError(f"{what} was given in memory, and the release that wrote this run did not store it")
        return self.find_own(what, name)

    def find(self, what: str, source: dict[str, Any]) -> Path:
        moved = (self.run_dir / os.path.relpath(source["path"], self.original_dir)).resolve()
        found = [path for path in dict.fromkeys((moved, Path(source["path"]))) if path.exists()]
        if not found:
            raise SnnError(f"{what} is missing: the run used {source['path']}")
        for path in found:
            if "graph_digest" in source or (digest := file_digest(path)) == source["digest"]:
                return path
        raise SnnError(f"{what} was altered after the run: {path} has the digest {digest}, not {source['digest']}")


def _snapshot(protocol: dict[str, Any], finder: _Finder) -> DatasetSnapshotBinding:
    record, dataset = protocol["dataset_binding"], protocol["dataset"]
    encoder, keys = record["encoder"], record["source"]["arrays"]
    return DatasetSnapshotBinding(
        path=finder.find("the snapshot", record["source"]),
        input_id=next(row["input_id"] for row in protocol["inputs"] if row["signal_type"] != "mask"),
        dataset_id=dataset["identity"],
        split=dataset["split"],
        encoder=DatasetEncoder(encoder["kind"], encoder["duration_ms"], encoder.get("max_rate_hz"), encoder["seed"]),
        feature_key=keys.get("features", "features"),
        label_key=keys.get("labels"),
        sample_cap=dataset["sample_cap"],
        shuffle=dataset["shuffle"],
        order_seed=record["order_seed"],
        mask_key=keys.get("mask"),
    )


def _with_data(spec: ExecutionSpec, graph: Graph, protocol: dict[str, Any], finder: _Finder) -> ExecutionSpec:
    options = {**spec.options, "batch_size": protocol["dataset"]["batch_size"]}
    if protocol["representation"] == "dataset_snapshot":
        return replace(spec, dataset_binding=_snapshot(protocol, finder), options=options)
    if protocol["representation"] == "none":
        return replace(spec, options=options | {"duration_ms": protocol["timing"]["duration_ms"]})
    loaders: dict[str, Any] = {"dense_array": load_dense_array_bindings, "event_stream": load_event_stream_bindings}
    bindings: dict[str, list[Any]] = {"dense_array": [], "event_stream": [], "poisson": []}
    for row in protocol["inputs"]:
        name, kind = row["input_id"], row["representation"]
        if kind == "poisson":
            steps, batch, *_ = row["shape"]
            categorical = row["protocol"] == "categorical_rate"
            bindings[kind].append(PoissonInputBinding(name, steps, batch, row["rates_hz"], row["seed"], categorical))
        else:
            loaded = loaders[kind](finder.find_given(f"input {name!r}", row["source"], INPUT_FILES[kind]), graph)
            bindings[kind] += [binding for binding in loaded if binding.input_id == name]
    dense, events, poisson = bindings.values()
    return replace(spec, input_bindings=dense, event_bindings=events, poisson_bindings=poisson)


def _recorded_spec(record: dict[str, Any], finder: _Finder) -> ExecutionSpec:
    protocol, request = record["execution_protocol"], record["simulation"]
    if protocol["schema"] != PROTOCOL_SCHEMA:
        raise SnnError(f"the protocol has schema {protocol['schema']!r}; this release reads {PROTOCOL_SCHEMA}")
    checkpoint = request["checkpoint"] and finder.find("the checkpoint", request["checkpoint"])
    source, folder = request["bundle"], None
    if source["kind"] != "checkpoint":
        folder = finder.run_dir / "bundle" if source["kind"] == "memory" else finder.find("the bundle", source)
    bundle = load_network(folder, None if folder else checkpoint).bundle
    if not bundle.graph.has_digest(source["graph_digest"]):
        raise SnnError(
            f"the bundle was altered after the run: {folder or checkpoint} has the graph digest "
            f"{bundle.graph.digest}, not {source['graph_digest']}"
        )
    state = request["runtime_state"]
    spec = ExecutionSpec(
        bundle=bundle,
        checkpoint=checkpoint,
        runtime_state=state and finder.find_given("the runtime state", state, STATE_FILE),
        seed=protocol["seeds"]["execution"],
        device=record["device"],
        backend=record["backend"],
        recording=request["recording"],
        spike_times=request.get("spike_times", ()),
        weights_every=request["weights_every_ms"] * ms if "weights_every_ms" in request else None,
        options={"inference_interventions": request["interventions"]},
    )
    return _with_data(spec, bundle.graph, protocol, finder)


def _resolved(protocol: dict[str, Any]) -> dict[str, Any]:
    """What resolving the inputs gave, without where they were kept."""
    snapshot = protocol.get("dataset_binding", {})
    return {
        "inputs": [{key: value for key, value in row.items() if key != "source"} for row in protocol["inputs"]],
        "timing": protocol["timing"],
        "seeds": protocol["seeds"],
        **{key: snapshot.get(key) for key in ("selected_indices", "encoder")},
    }


def _array_differences(file: Path, stored: dict[str, np.ndarray], tensors: dict[str, Any]) -> list[str]:
    found = []
    for name in sorted({*stored, *tensors}):
        before, now = stored.get(name), tensors[name].cpu().numpy() if name in tensors else None
        if before is None or now is None or before.shape != now.shape:
            found.append(f"{file.name}: {name!r} is absent from one run, or has another shape")
        elif changed := np.count_nonzero(before != now):
            gap = np.abs(before - now).max()
            found.append(f"{file.name}: {name!r} differs in {changed:,} of {now.size:,} values, by up to {gap:.3g}")
    return found


def _spike_differences(stored: dict[str, SpikeTimes], rerun: dict[str, SpikeTimes]) -> list[str]:
    found = []
    for name in sorted({*stored, *rerun}):
        if name not in stored or name not in rerun:
            found.append(f"{SPIKE_FILE}: {name!r} is absent from one run")
            continue
        before, now = stored[name], rerun[name]
        counts = len(before.steps), len(now.steps)
        differs = torch.zeros(min(counts), dtype=torch.bool)
        for key in ("steps", "samples", "cells"):
            differs |= getattr(before, key)[: len(differs)] != getattr(now, key)[: len(differs)]
        first = int(differs.byte().argmax()) if differs.any() else len(differs)
        if first < max(counts):
            step = min(int(x.steps[first]) for x in (before, now) if first < len(x.steps))
            found.append(
                f"{SPIKE_FILE}: {name!r} differs from {(now.first_step + step) * now.dt_ms:g} ms on, "
                f"and has {counts[1]:,} spikes where {counts[0]:,} are stored"
            )
    return found


def replay(
    run_dir: str | Path, *, device: str | None = None, backend: str | None = None, progress: bool = False
) -> Replay:
    """Rerun what `snn sim` or `ExecutionResult.write` stored, on the same device and backend unless told otherwise.

    A file that no longer matches its digest is an error. Nothing is written.
    """
    folder = Path(run_dir).resolve()
    file = folder / "metrics.json"
    record = read_json(file)
    if not isinstance(record, dict) or "simulation" not in record:
        raise SnnError(f"{file} is not the record of a simulation; expected a folder that `snn sim` wrote")
    check_format(file, record.get("format"), RUN_FORMAT)
    try:
        finder, before = _Finder(folder, record["out_dir"], record["files"]), _resolved(record["execution_protocol"])
        for name in ("outputs.npz", "recording.npz"):
            finder.find_own(name, name)
        spike_times = load_spike_times(folder) if "spike_times" in record["simulation"] else {}
        weights = load_weight_samples(folder) if "weights_every_ms" in record["simulation"] else {}
        spec = _recorded_spec(record, finder)
    except (LookupError, TypeError, AttributeError, StopIteration) as error:
        raise SnnError(f"{file} is altered or incomplete ({type(error).__name__}: {error})") from error
    spec = replace(spec, device=device or spec.device, backend=backend or ("auto" if device else spec.backend))
    result = simulate(spec, progress=progress)
    now = _resolved(result.metrics["execution_protocol"])
    changed = [key for key in now if first_difference(before[key], now[key], key)]
    differences = [f"the protocol's {key!r} resolves differently" for key in changed]
    for name, tensors in result.files.items():
        differences += _array_differences(folder / name, read_arrays(folder / name), tensors)
    stored_weights = {name: samples.values.numpy() for name, samples in weights.items()}
    rerun_weights = {name: samples.values for name, samples in result.weights.items()}
    differences += _array_differences(folder / WEIGHT_FILE, stored_weights, rerun_weights)
    differences += _spike_differences(spike_times, result.spike_times)
    return Replay(result, tuple(differences))
