"""The command line that the simulation recipes share."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from snn.errors import SnnError
from snn.storage import claim_out_dir

_SHORTEST_MS = 200  # a few cycles, or a few intervals for each cell


def simulation_arguments(name: str, description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    """`t_ms`, `seed`, and an `out_dir` that is ready to write to."""
    program, folder = f"python -m snn.recipes.{name}", Path("runs", name)
    parser = argparse.ArgumentParser(program, description=description, epilog=f"example: {program} --t-ms 2000")
    parser.add_argument("--out-dir", type=Path, default=folder, help=f"where the picture goes (default {folder})")
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run")
    parser.add_argument("--t-ms", type=float, default=1000, help="the simulated time (default 1000)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the connections and the input (default 0)")
    args = parser.parse_args(argv)
    if not _SHORTEST_MS <= args.t_ms < math.inf:
        parser.error(f"--t-ms: expected at least {_SHORTEST_MS}, got {args.t_ms:g}")
    try:
        claim_out_dir(args.out_dir, args.overwrite)
    except (SnnError, OSError) as error:
        parser.error(str(error))
    return args
