"""Cuts samples into batches, as a pure function of the seed and the epoch, and shares each between processes."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from snn.inputs import Batch, Snapshot
from snn.inputs.targets import Target
from snn.training.position import position


@dataclass(frozen=True, eq=False)
class ArraySamples:
    """Checked (time, samples, ...) tensors that are already in memory, served as a snapshot's samples are."""

    inputs: Mapping[str, Tensor]
    targets: Mapping[str, Target]
    record: dict[str, Any]

    def __len__(self) -> int:
        return next(iter(self.inputs.values())).shape[1]

    @property
    def steps(self) -> int:
        return next(iter(self.inputs.values())).shape[0]

    def batch(self, positions: np.ndarray, *, epoch: int = 0, augment: bool = False) -> Batch:
        indices = torch.from_numpy(positions)
        targets = {name: target.take(positions) for name, target in self.targets.items()}
        return Batch({name: value[:, indices] for name, value in self.inputs.items()}, targets, indices)

    def protocol(self, seed: int, metadata: Any, batch_size: int) -> dict[str, Any]:
        return {**self.record, "dataset": {**self.record["dataset"], "batch_size": min(batch_size, len(self))}}


Samples = Snapshot | ArraySamples


class Share:
    """One process's part of a batch."""

    def __init__(self, batch: Batch, samples: int, weight: float = 1.0, processes: int = 1) -> None:
        self.batch = batch
        self.samples = samples
        """0 if the batch ran out before this process, which then runs a stand-in to keep in step."""
        self.weight = weight
        """The factor on its mean loss that makes the mean over processes the whole batch's."""
        self.processes = processes

    def to(self, device: torch.device, **_: Any) -> "Share":
        if device.type == "cpu":  # The loader has made the spikes.
            return self
        return Share(self.batch.to(device), self.samples, self.weight, self.processes)

    def batch_mean(self, values: Tensor) -> Tensor:
        """The mean of (batch, ...) values over all processes. Its gradient is that of this process's own mean."""
        own = values.mean(0)
        if self.processes == 1:
            return own
        whole = own.detach() * (self.weight / self.processes)
        torch.distributed.all_reduce(whole)
        return whole + (own - own.detach())


class _Request(NamedTuple):
    positions: np.ndarray
    epoch: int
    samples: int
    weight: float
    processes: int


@dataclass(frozen=True)
class _Encode(Dataset):
    source: Samples
    augment: bool
    on_cpu: bool
    """Whether the model is. A GPU makes its own spikes, from a batch that is still compact."""

    def __getitem__(self, request: _Request) -> Share:
        batch = self.source.batch(request.positions, epoch=request.epoch, augment=self.augment)
        return Share(batch.to("cpu") if self.on_cpu else batch, request.samples, request.weight, request.processes)


@dataclass(frozen=True)
class _Plan:
    """Reads the epoch from the trainer whenever iteration starts. Lightning's `set_epoch` comes too late on resume."""

    trainer: Trainer
    count: int
    batch_size: int
    training: bool
    order_seed: int | None

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[_Request]:
        epoch = done = 0
        end = self.count
        if self.training:
            epoch, done = position(self.trainer)
            end = int(min(end, self.trainer.num_training_batches * self.batch_size))  # `limit_train_batches` cuts it
        order = np.arange(self.count)
        if self.order_seed is not None:
            generator = torch.Generator().manual_seed(self.order_seed + epoch)
            order = torch.randperm(self.count, generator=generator, device="cpu").numpy()
        rank, processes = self.trainer.global_rank, self.trainer.world_size
        for start in range(done * self.batch_size, end, self.batch_size):
            whole = order[start : start + self.batch_size]
            own = whole[rank::processes]
            weight = len(own) * processes / len(whole)
            yield _Request(own if len(own) else whole[:1], epoch, len(own), weight, processes)


class ResumableBatches:
    """A loader that finds its place from the trainer's `position`, and so has no state of its own to save."""

    def state_dict(self) -> dict[str, Any]:
        """Empty. Having this method tells Lightning that the loader can go on within an epoch."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Batches(ResumableBatches):
    """An epoch's batches. It is no `DataLoader`, so Lightning adds no sampler that would pad with repeated samples."""

    def __init__(
        self, trainer: Trainer, source: Samples, batch_size: int, training: bool, order_seed: int | None, workers: int
    ) -> None:
        self._plan = _Plan(trainer, len(source), batch_size, training, order_seed)
        on_cpu = trainer.strategy.root_device.type == "cpu"
        self._encode = _Encode(source, training, on_cpu)
        # A thread pays only if a core is free for it. Otherwise the kernels' own threads share the encoding.
        self._ahead = on_cpu and torch.get_num_threads() < _cores() // trainer.num_devices
        self._loader: DataLoader | None = None
        if workers:  # spawned: a fork would copy the kernels' thread pool in a broken state
            self._loader = DataLoader(
                self._encode,
                batch_size=None,
                sampler=self._plan,
                num_workers=workers,
                multiprocessing_context="spawn",
                persistent_workers=True,
                generator=torch.Generator(),
            )

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Share]:
        if self._loader is not None:
            yield from self._loader
        elif self._ahead:
            yield from one_ahead(self._encode.__getitem__, self._plan)
        else:  # Nothing waits for a GPU, so this loading overlaps with the work that is queued there.
            yield from map(self._encode.__getitem__, self._plan)


def _cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_ahead(function: Callable[[Any], Share], requests: Iterable[Any]) -> Iterator[Share]:
    """`map`, with a thread that works on the next request while the caller uses the present result."""
    with ThreadPoolExecutor(1, "snn-loader") as thread:
        present = None
        for request in requests:
            following = thread.submit(function, request)
            if present is not None:
                yield present.result()
            present = following
        if present is not None:
            yield present.result()
