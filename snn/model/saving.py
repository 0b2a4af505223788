"""Writes a model as a checkpoint, which holds its bundle and its weights as data."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.model.constraints import bounded
from snn.model.network_parameters import NetworkParameters
from snn.model.parameters import checked_weights
from snn.storage import CHECKPOINT_FORMAT, atomic_write, read_checkpoint
from snn.storage.files import PathLike


def network_entry(
    bundle: Bundle, weights: Mapping[str, Tensor], protocol: Mapping[str, Any], *, averaged: bool = False
) -> dict[str, Any]:
    """What goes under "snnfuse" in any checkpoint: enough to run the trained network with nothing else."""
    return {
        "format": CHECKPOINT_FORMAT,
        "bundle": bundle.to_payload(),
        "protocol": dict(protocol),
        "weights": dict(weights),
        "averaged": averaged,
    }


@torch.no_grad()
def save_model(model: NetworkParameters, path: PathLike, overwrite: bool) -> Path:
    """What `Model.save` does."""
    file, graph = Path(path), model.bundle.graph
    if file.is_dir():
        raise SnnError(f"{file} is a folder; give the name of a file, such as {file / 'model.ckpt'}")
    try:
        weights = checked_weights(graph, {name: value.cpu() for name, value in model.weights().items()})
    except SnnError as error:
        raise SnnError(f"{error}; {file} was not written") from None
    for name, value in weights.items():
        if graph.parameters[name].constraint and not torch.equal(bounded(graph.parameters[name], value), value):
            raise SnnError(
                f"parameter {name!r} is pruned to zero, which its bounds forbid, so a loaded model would differ from "
                f"this one; declare bounds that include zero. {file} was not written"
            )
    if getattr(model, "_smoothing_ms", 0):
        warnings.warn("delay_smoothing is not saved, so the loaded model will run without it", stacklevel=4)
    entry = network_entry(model.bundle, weights, {"seeds": {"execution": model.seed}})
    with atomic_write(file) as draft:
        if file.exists() and not overwrite and not _is_saved_model(file):
            raise SnnError(f"{file} holds something other than a saved model; choose another, or pass overwrite=True")
        with draft.open("wb") as stream:  # given a path, PyTorch would not say why a write failed
            torch.save({"snnfuse": entry}, stream)
    return file


def _is_saved_model(file: Path) -> bool:
    """A trainer's checkpoint is not one, since it holds what resumes its run. An empty file has nothing to lose."""
    try:
        return not file.stat().st_size or read_checkpoint(file).keys() == {"snnfuse"}
    except SnnError:
        return False
