"""Training the members of an ensemble side by side, keeping each as it finishes, and storing them in a run's folder."""

import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from joblib import Parallel, delayed, parallel_config
from tqdm import tqdm

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.nlb.data.files import PathLike, naming
from snn.nlb.fitting.member import LOGGED_UPDATES, Member, train_member
from snn.nlb.models.spiking import Ensemble, RateModel
from snn.storage import atomic_write, file_digest, read_checkpoint, scratch

Checkpoint = dict[str, Any]

_STORE = f"members{scratch.SUFFIX}"  # With this ending, an output folder that holds nothing else counts as empty.
_FEWEST_UPDATES_TO_SHARE = 500  # A process takes about as long to start as this many updates do.
_PROCESSES_ON_A_GPU = 4  # Each needs a CUDA context, which takes about half a gigabyte.


@dataclass(frozen=True)
class Options:
    """How a fit runs, as opposed to what it fits."""

    seed: int = 0
    device: str = "auto"
    backend: str = "auto"
    progress: bool = False


@contextmanager
def finished_members(out_dir: PathLike) -> Iterator[Path]:
    """The folder in which a fit keeps the members that have finished. It is removed if the block succeeds."""
    yield Path(out_dir, _STORE)
    shutil.rmtree(Path(out_dir, _STORE), ignore_errors=True)


def train_members(members: Sequence[Member], options: Options, store: Path | None, label: str) -> list[Checkpoint]:
    """The checkpoint of each member. Those that `store` holds are not trained again, and the others are added to it.

    There is a process for each of PyTorch's threads. An update of one small network is mostly Python, so processes
    keep the cores or a GPU busy where threads would not.
    """
    device = resolve_device(options.device, options.backend)
    finished = _read_finished(members, store) if store else {}
    waiting = {member.digest: member for member in members if member.digest not in finished}
    processes = min(
        torch.get_num_threads(), len(waiting), len(waiting) if device.type == "cpu" else _PROCESSES_ON_A_GPU
    )
    if sum(member.settings.updates for member in waiting.values()) < _FEWEST_UPDATES_TO_SHARE:
        processes = 1
    workers = parallel_config("loky", inner_max_num_threads=1, initializer=_end_with, initargs=(os.getpid(),))
    counts = {"total": len(finished) + len(waiting), "initial": len(finished)}
    with workers, tqdm(desc=label, unit="network", disable=not options.progress, **counts) as bar:
        parallel = Parallel(processes, return_as="generator_unordered", batch_size=1, mmap_mode="c")
        for digest, checkpoint in parallel(delayed(_train)(*item, device, options.backend) for item in waiting.items()):
            finished[digest] = checkpoint
            if store:
                with atomic_write(store / f"{digest}.ckpt") as draft:
                    _save(checkpoint, draft)
            bar.update()
    return [finished[member.digest] for member in members]


def _read_finished(members: Sequence[Member], store: Path) -> dict[str, Checkpoint]:
    finished = {}
    for member in members:
        with suppress(SnnError):  # A member whose file is missing or damaged is trained again.
            finished[member.digest] = read_checkpoint(store / f"{member.digest}.ckpt")
    return finished


def _train(digest: str, member: Member, device: torch.device, backend: str) -> tuple[str, Checkpoint]:
    return digest, train_member(member, device, backend)


def _end_with(parent: int) -> None:
    """Make a worker end soon after the process that started it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _save(checkpoint: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, PyTorch would not say why a write failed.
        torch.save(checkpoint, file)


def assemble(checkpoints: Sequence[Checkpoint], bin_ms: float, backend: str = "auto") -> Ensemble:
    return Ensemble([RateModel.from_checkpoint(each, backend) for each in checkpoints], bin_ms)


def write_members(checkpoints: Sequence[Checkpoint], folder: PathLike, prefix: str) -> dict[str, str]:
    """Write each member's checkpoint and losses to a subfolder. Returns the checkpoints' digests by path."""
    digests = {}
    for index, checkpoint in enumerate(checkpoints):
        path = Path(folder, name := f"{prefix}-{index}/last.ckpt")
        path.parent.mkdir(parents=True)
        _save(checkpoint, path)
        updates = checkpoint["snnfuse"]["protocol"]["settings"]["updates"]
        rows = (f"{min(k * LOGGED_UPDATES, updates)},{loss}\n" for k, loss in enumerate(checkpoint["losses"], 1))
        path.with_name("metrics.csv").write_text("step,train_loss\n" + "".join(rows))
        digests[name] = file_digest(path)
    return digests


def read_members(index: Path, digests: Mapping[str, str]) -> list[Checkpoint]:
    """The checkpoints that the file `index` lists."""
    checkpoints = []
    for name, digest in digests.items():
        with naming(path := index.parent / name):
            if file_digest(path) != digest:
                raise SnnError(f"it is not the checkpoint that {index.name} lists")
            checkpoints.append(read_checkpoint(path))
    return checkpoints
