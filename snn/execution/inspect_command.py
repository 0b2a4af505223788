"""`snn inspect`."""

from collections.abc import Sequence
from pathlib import Path

from snn.errors import SnnError
from snn.execution import flags


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "inspect",
        "Check the digests of a run folder, a bundle or a checkpoint, and describe it.",
        "snn inspect runs/ping",
        "snn inspect runs/train/best.ckpt",
    )
    text = "a folder that any command wrote, a bundle folder, or a training checkpoint"
    parser.add_argument("path", type=Path, metavar="PATH", help=text)
    flags.add_import_flag(parser)
    args = parser.parse_args(argv)

    from snn.execution.inspection import inspect_run, is_run_folder
    from snn.execution.sources import load_network

    flags.import_modules(args.imports)
    if is_run_folder(args.path):
        report, damaged = inspect_run(args.path)
        print(report)
        if damaged:
            raise SnnError(
                f"these files of {args.path} are missing, or were altered after the run: {', '.join(damaged)}"
            )
        return
    stored = args.path.is_file() and args.path.suffix != ".json"
    print(load_network(None if stored else args.path, args.path if stored else None).bundle.report())
