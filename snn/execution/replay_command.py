"""`snn replay`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import snn
from snn.execution import flags


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "replay",
        "Rerun a simulation from its record. Exits with 0 only if every digest matches and the results are identical.",
        "snn replay runs/ping",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a folder that `snn sim` wrote")
    flags.add_device_flags(parser, recorded=True)
    flags.add_import_flag(parser)
    args = parser.parse_args(argv)
    flags.import_modules(args.imports)
    outcome = snn.replay(args.run_dir, device=args.device, backend=args.backend, progress=True)
    if not outcome.identical:
        print("the digests match, but the results differ:", *outcome.differences, sep="\n  ")
        sys.exit(1)
    optional = {"spike times": outcome.result.spike_times, "weights": outcome.result.weights}
    *compared, last = "outputs", "recordings", *(name for name, kept in optional.items() if kept)
    print(f"the digests match, and the {', '.join(compared)} and {last} are identical")
