"""The `snn` command: finds a subcommand and loads only that one."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from snn import __version__
from snn.invocation import COMMAND_LINE

# Each of these light modules has COMMANDS: {name: ("module:function", summary)}.
# The function takes the remaining arguments and parses them itself.
_REGISTRIES = ("snn.training.commands", "snn.commands", "snn.nlb.commands", "snn.recipes.commands")

_NEW_OBJECTS = 200_000  # between collections of garbage; at Python's 700, they slow the import of PyTorch


def run() -> None:
    """`main`, as a process of its own."""
    gc.set_threshold(_NEW_OBJECTS)
    try:
        main()
    finally:
        gc.freeze()  # the process is ending, so there is nothing to gain from searching every module for garbage


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    commands = {name: entry for module in _REGISTRIES for name, entry in import_module(module).COMMANDS.items()}
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in commands.items())
    parser = argparse.ArgumentParser(
        prog="snn",
        description="Simulate and train spiking neural networks.",
        epilog=f"commands:\n{listing}\n\nexample:\n  snn demo --out-dir runs/demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"snnfuse {__version__}")
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="see `snn COMMAND --help`")
    name = parser.parse_args(arguments[:1]).command
    module, function = commands[name][0].split(":")
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"snn {name}: warning: {message}\n"
    outer_command = COMMAND_LINE.set(("snn", *arguments))
    try:
        getattr(import_module(module), function)(arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as `head` does; Python's own last flush must not complain either
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError) as error:
        sys.exit(f"snn {name}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        COMMAND_LINE.reset(outer_command)
        warnings.formatwarning = usual_format
