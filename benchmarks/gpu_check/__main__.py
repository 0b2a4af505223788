"""Test and time everything on a GPU, in parts of under 8 minutes. Each leaves its results in a folder of its own.

It needs no installation, data or network: only PyTorch, Triton, Numba, SciPy and pytest. The part "trainer" also
imports Lightning and TensorBoard, and "circuits" matplotlib. Peers that are not installed are left out.
Afterwards, on any machine, run python -m benchmarks.gpu_check.report

Example: python -m benchmarks.gpu_check --parts dense-tests recurrent
"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.gpu_check.parts import LIMIT_S, LOG, PARTS, read_log, run


def main(argv: list[str] | None = None) -> int:
    listing = "parts, most important first:\n" + "\n".join(f"  {name:13}{part.about}" for name, part in PARTS.items())
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=__doc__, epilog=listing, formatter_class=style
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), metavar="PART", help="default: all")
    add("--out", type=Path, default=Path("runs/gpu-check"), help="default: runs/gpu-check")
    add("--limit", type=float, default=LIMIT_S, help=f"seconds allowed for each part (default: {LIMIT_S:g})")
    add("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses the check without a GPU")
    flags = parser.parse_args(argv)
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, f"gpu-check: no GPU found: the PyTorch of {sys.executable} sees none\n")

    succeeded = []
    for name in flags.parts:
        print(f"{name}: writing {flags.out / name / LOG}", flush=True)
        succeeded.append(run(PARTS[name], flags.device, flags.out / name, flags.limit))
        log, ending = read_log(flags.out / name)
        print(*log.splitlines()[-15:], f"{name}: {ending}\n", sep="\n", flush=True)
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
