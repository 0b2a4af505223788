"""The arguments that several actions of `snn nlb` share."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from snn.execution import flags
from snn.nlb.data.datasets import NAMES
from snn.nlb.models.settings import Settings

Arguments = argparse.Namespace
Parser = argparse.ArgumentParser
Actions: TypeAlias = "argparse._SubParsersAction[Parser]"
DATA_EXAMPLE = "--data nlb/data.h5 --dataset mc_maze_small"


def add_action(actions: Actions, name: str, handler: Callable[[Arguments], None], *examples: str) -> Parser:
    """The parser of one action. The handler's docstring is its help."""
    texts: dict[str, Any] = {"help": handler.__doc__, "description": handler.__doc__}
    epilog = "example:\n" + "\n".join(f"  snn nlb {name} {example}" for example in examples)
    parser = actions.add_parser(name, **texts, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(action=handler)
    return parser


def add_data_flags(parser: Parser, required: bool) -> None:
    add = parser.add_argument
    default = "" if required else " (default: generated reaches)"
    add("--data", type=Path, required=required, metavar="PATH", help=f"HDF5 tensors, an NWB file or a folder{default}")
    add("--dataset", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--bin-ms", type=int, metavar="MS", help="the bin width, where the data does not settle it")


def data_files(path: Path) -> list[Path]:
    """The files that `--data` may read."""
    return list(path.rglob("*.nwb")) if path.is_dir() else [path]


def add_training_flags(parser: Parser, default: str = "the dataset's recipe", without: Sequence[str] = ()) -> None:
    """The seed, the device, and a flag for each setting that `without` does not name."""
    flags.add_seed_flag(parser, "the weights and the training batches")
    flags.add_device_flags(parser)
    add = parser.add_argument_group("settings").add_argument
    add("--config", type=Path, metavar="YAML", help=f"the settings below (default: {default})")
    for each in fields(Settings):
        if each.name not in without:
            kind = type(each.default)
            parsing = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind, "metavar": "X"}
            add(f"--{each.name.replace('_', '-')}", help=each.metadata["help"], **parsing)


def given_settings(arguments: Arguments) -> dict[str, Any]:
    """The settings that have a flag on the command line."""
    return {each.name: value for each in fields(Settings) if (value := getattr(arguments, each.name, None)) is not None}
