"""The peak memory of `snn nlb latents` on a long recording, and how its time grows with the number of trials.

Each case is a whole command in a process of its own, on a generated Kilosort folder. Memory is the sum over that
process and its workers, with what they share counted once, sampled five times a second. It needs Linux.
Flags that this script does not know go to the command, so `--updates 50` shortens the fits.

    python benchmarks/latents_scaling.py memory    # 300 units over an hour, as one recording in 20 ms bins
    python benchmarks/latents_scaling.py trials    # 100 and 1,000 trials of one second, with 50 units
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

SAMPLE_RATE, STEP_S, MEAN_HZ = 30_000, 0.02, 10


def write_recording(folder: Path, units: int, seconds: int) -> None:
    """Poisson spikes whose log rates mix four slow oscillations."""
    rng = np.random.default_rng(0)
    steps = np.arange(round(seconds / STEP_S))
    latents = np.sin(2 * np.pi * np.outer(steps * STEP_S, rng.uniform(0.3, 2, 4)))
    times = []
    for _ in range(units):
        counts = rng.poisson(MEAN_HZ * STEP_S * np.exp(latents @ rng.normal(0, 0.3, 4)))
        fired = np.repeat(steps, counts)
        times.append(((fired + rng.random(len(fired))) * STEP_S * SAMPLE_RATE).astype(np.uint64))
    np.save(folder / "spike_times.npy", np.concatenate(times))
    np.save(folder / "spike_clusters.npy", np.repeat(np.arange(units, dtype=np.int32), list(map(len, times))))
    (folder / "params.py").write_text(f"sample_rate = {SAMPLE_RATE}\n")


def session_bytes(leader: int) -> int:
    """The proportional set sizes of all processes in a session."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            if os.getsid(int(process.name)) == leader:
                total += sum(map(int, re.findall(r"^Pss: +(\d+) kB", (process / "smaps_rollup").read_text(), re.M)))
    return 1024 * total


def measure(units: int, seconds: int, in_trials: bool, flags: list[str]) -> tuple[float, float]:
    """The seconds that the command takes, and its peak GB."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_recording(folder, units, seconds)
        command = [sys.executable, "-m", "snn", "nlb", "latents", folder, "--out-dir", folder / "run", *flags]
        if in_trials:
            np.savetxt(folder / "trials.csv", np.arange(seconds), header="start_time", comments="")
            command += ["--trials", folder / "trials.csv", "--window", "0", "1000"]
        with (folder / "log").open("w") as log:
            start, peak = time.perf_counter(), 0
            process = subprocess.Popen(command, stderr=log, start_new_session=True)
            while process.poll() is None:
                peak = max(peak, session_bytes(process.pid))
                time.sleep(0.2)
        if process.returncode:
            sys.exit((folder / "log").read_text()[-2000:])
        return time.perf_counter() - start, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("memory", "trials"))
    arguments, flags = parser.parse_known_args()
    if arguments.case == "memory":
        seconds, peak = measure(300, 3600, False, flags)
        print(f"300 units over an hour: {peak:.2f} GB, {seconds:.1f} s")
    else:
        few, many = (measure(50, trials, True, flags)[0] for trials in (100, 1000))
        print(f"100 trials: {few:.1f} s; 1,000 trials: {many:.1f} s, which is {many / few:.2f} times as long")


if __name__ == "__main__":
    main()
