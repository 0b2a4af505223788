"""The wall time of the default `snn nlb fit` on MC_Maze_Small, imports included, in one or more checkouts.

    mkdir before && git archive ee55561 | tar -x -C before
    python -m benchmarks.nlb_fit DATA.h5 . before

A short fit first compiles each checkout's kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHORT = ["--members", "1", "--template-members", "0", "--updates", "5"]


def seconds(checkout: Path, data: Path, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "snn", "nlb", "fit", "--data", str(data), "--dataset", "mc_maze_small"]
        environment, start = os.environ | {"PYTHONPATH": str(checkout)}, time.perf_counter()
        subprocess.run([*command, "--out-dir", folder, *flags], cwd=checkout, env=environment, check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkouts", type=Path, nargs="+")
    arguments, times = parser.parse_args(), {}
    for checkout in arguments.checkouts:
        seconds(checkout.resolve(), arguments.data.resolve(), SHORT)
        times[checkout] = seconds(checkout.resolve(), arguments.data.resolve(), [])
    for checkout, taken in times.items():
        print(f"{checkout}: {taken:.1f} s")


if __name__ == "__main__":
    main()
