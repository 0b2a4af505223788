"""The flags that say what feeds a network, which `snn sim` and `snn profile` share."""

import argparse
from pathlib import Path
from typing import Any

import snn
from snn.errors import SnnError
from snn.execution import flags

_DEFAULT_BATCH = 64
_POISSON_FLAGS = ("input_rate", "input_rates")
_SNAPSHOT_FLAGS = ("max_samples", "dataset_encoder", "dataset_input_id", "dataset_target_id", "dataset_mask_key")


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `input_fields` reads."""
    add = parser.add_argument
    text = (
        f"the batch size of Poisson input (default {_DEFAULT_BATCH}) or of a network without inputs (default: as "
        "many as its stimuli have, or 1), or the samples of a snapshot to run at once"
    )
    add("--n-batch", type=int, metavar="N", help=text)
    add = parser.add_argument_group("replayed input").add_argument
    add("--input-file", type=Path, metavar="FILE", help="dense (time, batch, ...) arrays: NPY, or NPZ by input id")
    add("--event-file", type=Path, metavar="NPZ", help="spikes as step, batch and channel coordinates")
    add = parser.add_argument_group("Poisson input, for each spike input that no file feeds").add_argument
    add("--poisson-protocol", choices=("fixed-rate", "categorical-rate"), help="uses --t-ms and --input-rate(s)")
    add("--input-rates", type=float, nargs="+", metavar="HZ", help="the rates that categorical-rate draws from")
    flags.add_dataset_flags(parser)


def _duration_ms(args: argparse.Namespace) -> float:
    return flags.DEFAULT_DURATION_MS if args.t_ms is None else args.t_ms


def _poisson(args: argparse.Namespace, graph: "snn.Graph", fed: set[str]) -> list["snn.PoissonInputBinding"]:
    from snn.inputs.checks import steps_in

    names = [name for name, x in graph.inputs.items() if x.signal_type == "spikes" and name not in fed]
    if not names:
        raise SnnError("--poisson-protocol has nothing to feed: the graph has no spike input that a file does not")
    categorical = args.poisson_protocol == "categorical-rate"
    if categorical != bool(args.input_rates):
        raise SnnError("--poisson-protocol fixed-rate takes --input-rate, and categorical-rate needs --input-rates")
    flags.note_unused(args, ["input_rate"] if categorical else [], "categorical-rate")
    rates = args.input_rates or [flags.DEFAULT_RATE_HZ if args.input_rate is None else args.input_rate]
    steps = steps_in("--t-ms", _duration_ms(args), graph.dt_ms)
    batch = (graph.samples or _DEFAULT_BATCH) if args.n_batch is None else args.n_batch
    return [snn.PoissonInputBinding(name, steps, batch, tuple(rates), args.seed, categorical) for name in names]


def input_fields(args: argparse.Namespace, graph: "snn.Graph") -> dict[str, Any]:
    """The fields of an `ExecutionSpec` that the input flags fill."""
    routes = [name for name in ("input_file", "event_file", "poisson_protocol") if getattr(args, name)]
    if args.dataset_file:
        if routes:
            raise SnnError(f"--dataset-file cannot be combined with --{routes[0].replace('_', '-')}")
        flags.note_unused(args, ["input_rates"], "a snapshot")
        return {"dataset_binding": flags.dataset_binding(args, graph), "options": {"batch_size": args.n_batch}}
    flags.note_unused(args, _SNAPSHOT_FLAGS, "anything but --dataset-file")
    dataset = {"identity": args.input_dataset_id, "split": args.input_split, "shuffle": args.input_shuffle}
    fields: dict[str, Any] = {"protocol": {"dataset": dataset}}
    if not routes:
        if graph.inputs:
            raise SnnError(
                f"the graph's inputs {list(graph.inputs)} need --input-file, --event-file, --poisson-protocol "
                "or --dataset-file"
            )
        flags.note_unused(args, _POISSON_FLAGS, "a graph without inputs")
        return fields | {"options": {"duration_ms": _duration_ms(args), "batch_size": args.n_batch}}
    dense = snn.load_dense_array_bindings(args.input_file, graph) if args.input_file else ()
    events = snn.load_event_stream_bindings(args.event_file, graph) if args.event_file else ()
    if args.poisson_protocol:
        fed = {binding.input_id for binding in dense} | {binding.input_id for binding in events}
        fields["poisson_bindings"] = _poisson(args, graph, fed)
    else:
        flags.note_unused(args, (*_POISSON_FLAGS, "t_ms", "n_batch"), "replayed input")
    return fields | {"input_bindings": dense, "event_bindings": events}
