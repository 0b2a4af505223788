"""Reads a checkpoint as a `Model`."""

from pathlib import Path

import torch

from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph import Bundle
from snn.model import Model
from snn.storage import read_checkpoint
from snn.storage.files import PathLike

__all__ = ["load"]


def load(
    checkpoint: PathLike,
    *,
    backend: str = "auto",
    surrogate: Surrogate | None = None,
    memory_budget: float | None = None,
) -> Model:
    """The trained network in a file from `Model.save` or from the trainer, on the CPU and in evaluation mode.

    The file is read as data, and no code in it is run. The keywords are those of `Model`.
    """
    if not isinstance(checkpoint, str) and not hasattr(checkpoint, "__fspath__"):
        raise SnnError(f"load: expected the path of a checkpoint, got {type(checkpoint).__name__}")
    file = Path(checkpoint)
    if (file / "manifest.json").is_file():
        raise SnnError(f"{file} is a bundle, which has no trained weights; use snn.Model(snn.load_bundle(...))")
    if found := sorted(map(str, file.glob("*.ckpt"))):
        raise SnnError(f"{file} is a folder; give a checkpoint from it: {' or '.join(found)}")
    contents = read_checkpoint(file)
    if "nlb" in contents:
        raise SnnError(f"{file} is one member of an `snn nlb fit` run, and no network by itself; use the run's folder")
    stored = contents["snnfuse"]
    seed = stored["protocol"].get("seeds", {}).get("execution", 0)
    model = Model(Bundle.from_payload(stored["bundle"]), seed, backend, surrogate, memory_budget)
    if any(getattr(weight, "dtype", None) == torch.float64 for weight in stored["weights"].values()):
        model.double()
    model.load_weights(stored["weights"])
    return model.eval()
