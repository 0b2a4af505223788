"""What a system hands to the harness: one call that can be repeated, timed and weighed."""

import ctypes
import gc
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import repeat, seconds_of


class Outcome(NamedTuple):
    """A call's results, in the system's own array type. Inference has no gradients."""

    loss: Any
    gradients: Mapping[str, Any]


class Runner:
    """A workload, ready to run on one system, with its inputs already on the device."""

    note = ""
    """The configuration, in a few words."""

    def call(self) -> Outcome:
        """Run once, and return when the device has finished."""
        raise NotImplementedError

    def capture(self) -> Outcome | None:
        """If this runner is meant to, make later calls replay a recording, and return a replay's results."""

    def rates_hz(self) -> dict[str, float]:
        """The mean firing rate of each population, from a run of its own. Only ours reports them."""
        return {}

    def seconds(self) -> float:
        """The time of one call."""
        return seconds_of(self.call)

    def times(self, seconds: float) -> list[float]:
        """The times of as many calls as fit in `seconds`: at least 3, and at most 1,000."""
        return repeat(self.seconds, least=3, seconds=seconds, most=1000)

    def peak_bytes(self) -> int | None:
        """How far one call raises the process's resident memory. Needs Linux with glibc."""
        if sys.platform != "linux":
            return None
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed by earlier calls would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before = status_bytes("VmRSS")
        self.call()
        return max(status_bytes("VmHWM") - before, 0)


def status_bytes(key: str, status: Path = Path("/proc/self/status")) -> int:
    """A memory figure of a Linux process: VmRSS is what is resident now, and VmHWM its peak."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", status.read_text())[0])
