"""The parts of the check, most important first, and how one is run against the clock."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).parents[2]
LIMIT_S, GRACE_S = 450.0, 20.0
"""A part is interrupted after the first, and killed if it has not ended the second later. That is under 8 minutes."""
LOG = "log.txt"
_ENDING = "gpu-check: "


@dataclass(frozen=True)
class Part:
    about: str
    kind: Literal["tests", "training", "layers", "circuits", "text"]
    """What it leaves: pytest's log, the JSON file of that benchmark, or whatever it prints."""
    arguments: tuple[str, ...]
    """Those of pytest, or a module and its own."""

    def command(self, device: str, folder: Path) -> list[str]:
        if self.kind == "tests":  # a line for each test as it ends, so that an interrupted run still says what passed
            workers = ["--numprocesses", "auto", "--maxprocesses", "14"] if find_spec("xdist") else []
            return ["pytest", "--verbose", "-rN", "--tb=short", "--color=no", *workers, *self.arguments]
        return [*self.arguments, "--device", device, *([] if self.kind == "text" else ["--out", str(folder)])]


def _tests(about: str, paths: str, chosen: str = "triton") -> Part:
    return Part(about, "tests", (*paths.split(), "-k", chosen))


def _training(about: str, workloads: str, systems: str) -> Part:
    arguments = f"benchmarks.run --no-plot --modes train --workloads {workloads} --systems snnfuse {systems}"
    return Part(about, "training", tuple(arguments.split()))


_NOT_DENSE = "(sparse or poisson or plastic or interpolated or conv)"
_MODELS = "tests/core/model tests/core/dynamics tests/core/nn tests/core/execution tests/core/inputs"

PARTS = {
    "dense-tests": _tests("The kernels for dense links", "tests/kernels", f"triton and not {_NOT_DENSE}"),
    "recurrent": _training("Training recurrent networks", "ping rlif wide adaptive", "pytorch jax"),
    "trainer": Part("A Lightning epoch against its bare passes", "text", ("benchmarks.lightning_epoch",)),
    "other-tests": _tests("The kernels for all other links", "tests/kernels", f"triton and {_NOT_DENSE}"),
    "model-tests": _tests("Models, layers and captured calls", _MODELS),
    "circuits": Part("Large sparse circuits", "circuits", ("benchmarks.circuits",)),
    "plasticity": Part("Plastic circuits", "text", ("benchmarks.plasticity",)),
    "small": _training("Training feed-forward and tiny networks", "lif tiny", "pytorch jax spikingjelly"),
    "layers": Part("Learned delays and convolutions", "layers", ("benchmarks.layers",)),
}


def run(part: Part, device: str, folder: Path, limit_s: float = LIMIT_S) -> bool:
    """Runs a part, in place of its earlier results, and returns whether it succeeded.

    The part writes its log and its rows as it goes, so they are there even if this process is killed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in LOG, f"{device}.json", f"{device}.md":
        (folder / name).unlink(missing_ok=True)
    command = [sys.executable, "-u", "-m", *part.command(device, folder.resolve())]
    start, ending = time.monotonic(), "cut short"
    with (folder / LOG).open("a") as log:
        # The part leads a process group, so that its workers can be ended with it.
        with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0) as child:
            try:
                ending = "failed" if child.wait(limit_s) else "finished"
            except subprocess.TimeoutExpired:
                pass
            finally:
                _end(child)
        print(f"\n{_ENDING}{ending} after {time.monotonic() - start:.0f} s", file=log)
    return ending == "finished"


def _end(child: subprocess.Popen) -> None:
    """Interrupts it first, so that pytest prints its failures and a benchmark ends its children."""
    if child.returncode is None:
        child.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def read_log(folder: Path) -> tuple[str, str]:
    """What a part printed, and how it ended."""
    text, _, ending = (folder / LOG).read_text(errors="replace").partition(f"\n{_ENDING}")
    return text.strip(), ending.strip() or "cut short"


def outcomes(log: str) -> dict[str, str]:
    """That of each test in pytest's log, which names it after the outcome if there are several workers."""
    words = "PASSED|FAILED|ERROR|SKIPPED"
    found = re.findall(rf"^(\S+::.+?) ({words})\b|^\[gw\d+\] \[ *\d+%\] ({words}) (.+?) *$", log, re.MULTILINE)
    return {test or later_test: (word or earlier_word).lower() for test, word, earlier_word, later_test in found}
