"""Command-line flags that several commands share. Importing this loads nothing heavy, so `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.errors import SnnError

if TYPE_CHECKING:
    from snn.graph import Graph
    from snn.inputs import DatasetSnapshotBinding

DEFAULT_DURATION_MS = 200.0
DEFAULT_RATE_HZ = 25.0
BACKENDS = ("auto", "cpu", "triton", "reference")
"""Those of `snn.kernels`, which cannot be imported without PyTorch. A test keeps the two lists equal."""
ENCODERS = ("rate-poisson", "prebinned-spikes", "event-bin", "latency", "event-count", "prebinned-counts", "continuous")


def command_parser(name: str, description: str, *examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"snn {name}",
        description=description,
        epilog="example:\n" + "\n".join(f"  {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_import_flag(parser: argparse.ArgumentParser, dest: str = "imports") -> None:
    text = "import a module that registers custom neurons, synapses or surrogates (repeatable)"
    parser.add_argument("--import", dest=dest, action="append", default=[], metavar="MODULE", help=text)


def import_modules(names: Iterable[str]) -> None:
    """Import the modules that `--import` named, looking in the working folder too."""
    for name in names:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            import_module(name.removesuffix(".py"))
        except (ImportError, TypeError) as error:
            raise SnnError(f"--import {name}: {error}") from None


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run")


def add_output_flags(
    parser: argparse.ArgumentParser, text: str = "the folder for the results", *, required: bool = True
) -> None:
    """--out-dir, with `text` as its help, and --overwrite."""
    parser.add_argument("--out-dir", type=Path, required=required, metavar="DIR", help=text)
    add_overwrite_flag(parser)


def add_seed_flag(parser: argparse.ArgumentParser, seeded: str = "weights, encoding, order and noise") -> None:
    parser.add_argument("--seed", type=int, default=0, help=f"seeds {seeded} (default 0)")


def add_device_flags(parser: argparse.ArgumentParser, *, recorded: bool = False) -> None:
    """--device and --backend. They default to "auto" or, for a command that reads them from a record, to None."""
    default, text = (None, "default: the recorded one") if recorded else ("auto", "default: auto")
    parser.add_argument("--device", default=default, help=f"auto, cpu, cuda, cuda:N or mps ({text})")
    parser.add_argument("--backend", default=default, choices=BACKENDS, help=text)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """--out-dir, --overwrite, --seed, --device, --backend and --import."""
    add_output_flags(parser)
    add_seed_flag(parser)
    add_device_flags(parser)
    add_import_flag(parser)


def _pair(text: str) -> tuple[str, str]:
    name, _, key = text.partition("=")
    return name, key or name


def add_dataset_flags(parser: argparse.ArgumentParser, *, training: bool = False) -> None:
    """The flags that `dataset_binding` reads. `training` adds further targets and augmentation."""
    add = parser.add_argument_group("dataset snapshot").add_argument
    add("--dataset-file", type=Path, metavar="NPZ", help="a dataset snapshot")
    add("--dataset-encoder", type=lambda kind: kind.replace("_", "-"), choices=ENCODERS, help="how it becomes input")
    add("--input-dataset-id", metavar="NAME", help="the dataset's identity, for the protocol")
    add("--input-split", metavar="NAME", help="its split, such as train or test")
    add("--dataset-input-id", metavar="ID", help="the graph input to feed (default: the only one)")
    add("--dataset-target-id", metavar="ID", help="the training target that the labels become")
    add("--dataset-feature-key", default="features", metavar="KEY", help="default: features")
    add("--dataset-label-key", default="labels", metavar="KEY", help="default: labels; '' if there are none")
    add("--dataset-mask-key", metavar="KEY", help="a (time, samples) array of valid steps")
    add("--max-samples", type=int, metavar="N", help="keep N samples, after any shuffle")
    add("--input-shuffle", action=argparse.BooleanOptionalAction, help="permute the samples by --seed")
    add("--t-ms", type=float, metavar="MS", help=f"the length of a presentation (default {DEFAULT_DURATION_MS:g})")
    add("--input-rate", type=float, metavar="HZ", help=f"the (maximum) Poisson rate (default {DEFAULT_RATE_HZ:g})")
    parser.set_defaults(dataset_sample_target=[], dataset_step_target=[], time_shift_ms=0.0, channel_dropout=0.0)
    if training:
        for kind, axes in (("sample", "samples"), ("step", "time, samples")):
            text = f"a further target, from a ({axes}, ...) array (repeatable)"
            add(f"--dataset-{kind}-target", type=_pair, action="append", metavar="ID=KEY", help=text)
        add("--time-shift-ms", type=float, metavar="MS", help="move each training sample by up to this much")
        add("--channel-dropout", type=float, metavar="P", help="silence each channel of a training sample by chance")


def note_unused(args: argparse.Namespace, names: Iterable[str], route: str) -> None:
    """Say which of these flags were given though `route` has no use for them."""
    for name in names:
        if getattr(args, name) is not None:
            print(f"note: --{name.replace('_', '-')} has no effect with {route}", file=sys.stderr)


def encode_as_trained(args: argparse.Namespace, protocol: Mapping[str, Any]) -> None:
    """Fill the encoder flags that were left out from a checkpoint's protocol, so that its weights get like input."""
    encoder = protocol.get("dataset_binding", {}).get("encoder", {})
    kind = encoder.get("kind", "").replace("_", "-")
    if not kind or args.dataset_encoder not in (None, kind):
        return
    trained = {"dataset_encoder": kind, "t_ms": encoder.get("duration_ms"), "input_rate": encoder.get("max_rate_hz")}
    taken = {name: value for name, value in trained.items() if value is not None and getattr(args, name) is None}
    vars(args).update(taken)
    if taken:
        print("as in training:", *(f"--{k.replace('_', '-')} {value}" for k, value in taken.items()), file=sys.stderr)


def dataset_binding(args: argparse.Namespace, graph: "Graph") -> "DatasetSnapshotBinding":
    """The snapshot that the dataset flags and `--seed` describe."""
    from snn.inputs import DatasetEncoder, DatasetSnapshotBinding
    from snn.inputs.snapshot import ENCODERS as KINDS

    needed = ("dataset_file", "dataset_encoder", "input_dataset_id", "input_split")
    if missing := [f"--{name.replace('_', '-')}" for name in needed if not getattr(args, name)]:
        raise SnnError(f"a dataset snapshot needs {', '.join(missing)}")
    kind = args.dataset_encoder.replace("-", "_")
    values = {
        "duration_ms": DEFAULT_DURATION_MS if args.t_ms is None and kind != "continuous" else args.t_ms,
        "max_rate_hz": DEFAULT_RATE_HZ if args.input_rate is None else args.input_rate,
        "seed": args.seed,
    }
    takes = KINDS[kind].takes
    unused = (flag for flag, name in (("t_ms", "duration_ms"), ("input_rate", "max_rate_hz")) if name not in takes)
    note_unused(args, unused, f"the {args.dataset_encoder} encoder")
    fed = [name for name, declared in graph.inputs.items() if declared.signal_type != "mask"]
    return DatasetSnapshotBinding(
        path=args.dataset_file,
        input_id=args.dataset_input_id or next(iter(fed), ""),
        dataset_id=args.input_dataset_id,
        split=args.input_split,
        encoder=DatasetEncoder(kind, **{name: values[name] for name in takes}),
        target_id=args.dataset_target_id,
        feature_key=args.dataset_feature_key,
        label_key=args.dataset_label_key or None,
        sample_cap=args.max_samples,
        shuffle=bool(args.input_shuffle),
        order_seed=args.seed,
        sample_targets=dict(args.dataset_sample_target),
        step_targets=dict(args.dataset_step_target),
        mask_key=args.dataset_mask_key,
        time_shift_ms=args.time_shift_ms,
        channel_dropout=args.channel_dropout,
        augmentation_seed=args.seed,
    )
