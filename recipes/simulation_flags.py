"""The command line that the simulation recipes share."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from snn.errors import SnnError
from snn.execution import flags
from snn.plot.files import made_by_matplotlib, save_figures
from snn.storage import OutputFolder

_SHORTEST_MS = 200  # a few cycles, or a few intervals for each cell


def run_simulation(
    name: str,
    description: str | None,
    argv: Sequence[str] | None,
    draw: Callable[..., Figure],
    picture: str,
    *,
    duration_ms: float = 1000,
    scalable: bool = False,
) -> None:
    """Parse the flags, call `draw(duration_ms, seed)`, and save its figure as the file `picture`.

    `duration_ms` is the default of --t-ms. A `scalable` recipe also has the flag --scale, which `draw` takes third.
    """
    program, folder = f"python -m snn.recipes.{name}", Path("runs", name)
    parser = argparse.ArgumentParser(program, description=description, epilog=f"example: {program} --t-ms 3000")
    flags.add_output_flags(parser, f"where the picture goes (default {folder})", required=False)
    parser.set_defaults(out_dir=folder)
    parser.add_argument("--t-ms", type=float, default=duration_ms, help="the simulated time (default %(default)g)")
    flags.add_seed_flag(parser, "the connections and the input")
    if scalable:
        parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of cells (default 1)")
    args = parser.parse_args(argv)
    if not _SHORTEST_MS <= args.t_ms < math.inf:
        parser.error(f"--t-ms: expected at least {_SHORTEST_MS}, got {args.t_ms:g}")

    def recognise(file: Path) -> bool:
        """In release 0.1, the picture was all that a run left in its folder."""
        return made_by_matplotlib(file) and list(file.parent.glob("[!.]*")) == [file]

    try:
        with OutputFolder(args.out_dir, [picture], overwrite=args.overwrite, recognise=recognise) as claim:
            figure = draw(args.t_ms, args.seed, *([args.scale] if scalable else []))
            print("wrote", *save_figures(claim, {picture: figure}, dpi=120))
    except (SnnError, OSError) as error:
        parser.error(str(error))
