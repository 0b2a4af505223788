"""Checkpoint files: versioned, written atomically, and read as data only."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Bundle
from snn.graph.codec import encode, first_difference
from snn.model import Model
from snn.model.parameters import attribute
from snn.model.saving import network_entry
from snn.storage import CHECKPOINT_FORMAT, atomic_write, check_format, read_checkpoint
from snn.storage.files import PathLike
from snn.training.averaging import evaluate_the_average
from snn.training.guard import NonFiniteError
from snn.training.private import rewind_to_last_update

INTO_DRAFT = {"into_draft": True}
"""The `storage_options` for a path that is itself a draft, which the caller then puts in place."""


class HeldCheckpoint:
    """The `storage_options` for a checkpoint that is not written yet, but left in `content`."""

    content: dict[str, Any]

    def detach(self) -> None:
        """Make the content a copy, which training cannot change."""
        entry = self.content.get("snnfuse", {})  # Our entry is a copy already, and the `state_dict` shares its weights.
        copies = set(entry.get("weights", {}).values())

        def copied(x: Tensor) -> Tensor:
            return x if x in copies else x.detach().to("cpu", copy=True)

        for name in self.content.keys() - {"snnfuse"}:
            live = self.content[name]
            self.content[name] = apply_to_collection(live, Tensor, copied)
            if isinstance(live, OrderedDict):  # A `state_dict` keeps its modules' metadata in an attribute.
                vars(self.content[name]).update(vars(live))

    @property
    def weight_bytes(self) -> int:
        return sum(value.nbytes for value in self.content["state_dict"].values() if isinstance(value, Tensor))


_MAY_DIFFER = (".source.path", ".training_iteration.epochs")
"""A resumed run may read its files from another place, and may run for more epochs."""


def checkpoint_entry(
    model: Model, protocol: Mapping[str, Any], averaged: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """What goes under "snnfuse" in a checkpoint: enough to simulate the trained network with nothing else.

    Under weight averaging, the `averaged` weights are the ones that are scored, and replace the model's own.
    """
    weights = {name: value.cpu() for name, value in (model.weights() if averaged is None else averaged).items()}
    if broken := [name for name, weight in weights.items() if not math.isfinite(weight.abs().max())]:
        raise NonFiniteError(f"{', '.join(broken)} is not finite; no checkpoint was written")
    return network_entry(model.bundle, weights, protocol, averaged=averaged is not None)


def share_weights(checkpoint: dict[str, Any], path: str) -> None:
    """Where the `state_dict` of the `Model` at `path` repeats a weight of our entry, let the file hold it only once."""
    state = checkpoint["state_dict"]
    for name, weight in checkpoint["snnfuse"]["weights"].items():
        stored = state.get(key := f"{path}.{attribute(name)}")
        if stored is not None and stored.is_cpu and stored.dtype == weight.dtype and torch.equal(stored, weight):
            state[key] = weight


class SafeCheckpointIO(CheckpointIO):
    """A kill during a save leaves the previous file whole, and a load never unpickles an object."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        if isinstance(storage_options, HeldCheckpoint):
            storage_options.content = dict(checkpoint)
            return
        writing = nullcontext(Path(path)) if storage_options == INTO_DRAFT else atomic_write(path)
        # Given a path in place of an open file, PyTorch would not say why a write failed.
        with writing as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: PathLike, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        if (checkpoint := read_checkpoint(path)).keys() == {"snnfuse"}:
            raise SnnError(
                f"{path} is a saved model, which holds no run to resume and cannot be a ckpt_path; start from it with "
                "initial_weights (--load-weights), or with SpikingModule.load_from_checkpoint"
            )
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        Path(path).unlink(missing_ok=True)


def accept_checkpoint(
    trainer: Trainer, checkpoint: dict[str, Any], bundle: Bundle, protocol: Mapping[str, Any]
) -> None:
    """Check a checkpoint that Lightning has just read, and prepare it for resuming or for evaluation."""
    if trainer.state.fn != "fit":
        check_resumable(checkpoint, bundle, None)
        evaluate_the_average(checkpoint)
        return
    check_resumable(checkpoint, bundle, protocol)
    if "optimizer_states" not in checkpoint:
        raise SnnError("the checkpoint holds weights only, so it cannot be resumed; start a new run from its weights")
    rewind_to_last_update(checkpoint, trainer.accumulate_grad_batches)


def check_resumable(checkpoint: Mapping[str, Any], bundle: Bundle, protocol: Mapping[str, Any] | None) -> None:
    """Refuse a checkpoint of another graph or, given the new run's `protocol`, of another recipe, data or seed."""
    if not isinstance(saved := checkpoint.get("snnfuse"), dict):
        raise SnnError("this is not an snnfuse checkpoint: it has no 'snnfuse' entry")
    check_format("the checkpoint", saved.get("format"), CHECKPOINT_FORMAT)
    old = Bundle.from_payload(saved["bundle"])
    pairs: dict[str, tuple[Any, Any]] = {}
    if old.graph != bundle.graph:
        pairs["graph"] = encode(old.graph, fresh=True)[0], encode(bundle.graph, fresh=True)[0]
        pairs["graph.digest"] = old.graph.digest, bundle.graph.digest
    if protocol is not None:
        before, now = (b.training and {**b.training.to_json(fresh=True), "epochs": None} for b in (old, bundle))
        pairs["recipe"] = before, now
        pairs["protocol"] = saved["protocol"], protocol
    for field, pair in pairs.items():
        if difference := first_difference(*pair, field, _MAY_DIFFER):
            raise SnnError(f"the checkpoint is from another run: {difference}")
