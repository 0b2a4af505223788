"""The folder that a run leaves: checkpoints, the history of its epochs, scores and predictions."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snn.storage import OutputFolder, array_names, read_checkpoint, read_json, write_json
from snn.training.history import Row

METRICS_FORMAT = 1
LOGS, CONFIG, BEST, LAST = "tensorboard", "config.yaml", "best.ckpt", "last.ckpt"
PREDICTIONS = "predictions.npz"
REPORTS = ("metrics.json", "validation.json", "test.json", PREDICTIONS)
"""The files that describe a finished run's weights, and that further training therefore removes."""


class RunFolder:
    """Claims a run's folder for one call of the trainer, and writes its files. Only the first process uses it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: list[str | Path] = []
        """Files that the run reads, and must not replace."""
        self.waiting: dict[str, bytes] = {}
        """Files that go in with the next set, so that a run which is refused leaves none of them."""
        self.written = False
        """Whether anything has been put in place under the present claim."""
        self._claim: OutputFolder | None = None
        self._background: Future[None] | None = None

    def output(self, names: Sequence[str], *, overwrite: bool = False, resume: bool = False) -> OutputFolder:
        """A claim on the folder for writing the files `names`."""
        options: dict[str, Any] = {"sources": self.sources, "ignore": [LOGS], "recognise": _is_early_result}
        return OutputFolder(self.path, names, overwrite=overwrite, resume=resume, **options)

    @contextmanager
    def claimed(self, names: Sequence[str], *, overwrite: bool, resume: bool) -> Iterator[None]:
        """Hold the claim that `writing` uses, until all is written."""
        with self.output(names, overwrite=overwrite, resume=resume) as self._claim:
            self.written = False
            try:
                yield
            finally:
                self.wait()

    def training_names(self, resume: bool) -> list[str]:
        """The files that training takes over. A new run also removes the settings that an earlier one saved."""
        settings = [CONFIG] if CONFIG in self.waiting else [] if resume else ["*.yaml"]
        return [*settings, *REPORTS, "metrics.csv", BEST, LAST]

    @contextmanager
    def writing(self, remove: Sequence[str] = ()) -> Iterator[Path]:
        """Yield an empty folder, whose files are then put in place together."""
        assert self._claim is not None, "the trainer claims the folder before it runs"
        with self._claim.writing(remove) as draft:
            for name, content in self.waiting.items():
                (draft / name).write_bytes(content)
            yield draft
        self.waiting, self.written = {}, True

    def in_background(self, write: Callable[[], None]) -> None:
        """Run `write` in a thread. Call `wait` before anything else uses the folder."""
        thread = ThreadPoolExecutor(1, "snn-checkpoint")
        self._background = thread.submit(write)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the files that are being written are in place, or raise what went wrong with them."""
        if self._background is not None:
            try:
                self._background.result()
            finally:  # After Ctrl-C the thread still writes, so the next call must wait for it too.
                self._background = None if self._background.done() else self._background

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_background": None}

    def write_report(self, name: str, content: Mapping[str, Any]) -> None:
        """Put one JSON file in place."""
        with self.writing() as draft:
            write_json(draft / name, content)


def write_history(folder: Path, rows: Sequence[Row]) -> None:
    columns = dict.fromkeys(["epoch", "step", *(name for row in rows for name in row)])
    with (folder / "metrics.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns))
        writer.writeheader()
        writer.writerows(rows)


def _is_early_result(file: Path) -> bool:
    """Whether a run of release 0.1 wrote this file. That release kept no record of the files in a folder."""
    if file.suffix == ".ckpt":
        return bool(read_checkpoint(file))
    if file.suffix == ".npz":
        return {"snnfuse_format", "indices"} <= set(array_names(file))
    if file.suffix == ".json":
        content = read_json(file)
        return isinstance(content, dict) and "format" in content and ("monitor" in content or "checkpoint" in content)
    if file.name not in ("metrics.csv", CONFIG) or not read_checkpoint(file.with_name(LAST)):
        return False
    return file.read_bytes().startswith(b"# lightning.pytorch==" if file.name == CONFIG else b"epoch,step,")
