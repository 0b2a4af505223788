"""`snn profile`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import snn
from snn.errors import SnnError
from snn.execution import flags
from snn.execution.input_flags import add_input_flags, input_fields


def _parser() -> argparse.ArgumentParser:
    parser = flags.command_parser(
        "profile",
        "Count a network's synaptic operations, sparsity, footprint and energy for one sample, by NeuroBench's\n"
        "definitions. It takes its inputs as `snn sim` does.",
        "snn profile runs/train/best.ckpt --dataset-file data/test.npz",
        "snn profile model.ckpt --input-file spikes.npy --accumulate-pj 0.03 --json",
        "snn profile brunel --t-ms 1000",
    )
    add = parser.add_argument
    add("network", type=Path, metavar="NETWORK", help="a checkpoint, or a bundle folder for its starting weights")
    add("--accumulate-pj", type=float, metavar="PJ", help="the energy of an accumulate (default 0.9)")
    add("--multiply-accumulate-pj", type=float, metavar="PJ", help="that of a multiply-accumulate (default 4.6)")
    add("--json", action="store_true", help="print the figures as JSON, in place of the table")
    flags.add_seed_flag(parser)
    flags.add_device_flags(parser)
    flags.add_import_flag(parser)
    add_input_flags(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)

    from snn.execution.feeds import open_feed
    from snn.execution.options import Options
    from snn.execution.sources import load_network
    from snn.execution.spec import resolve_device
    from snn.inputs.streams import whole_tensor

    flags.import_modules(args.imports)
    if not args.network.exists():
        raise SnnError(f"{args.network}: expected a checkpoint or a bundle folder, found nothing")
    network = load_network(None, args.network) if args.network.is_file() else load_network(args.network, None)
    graph, device = network.bundle.graph, resolve_device(args.device, args.backend)
    if args.dataset_file:
        flags.encode_as_trained(args, network.protocol)
        # Nothing is stored, so the snapshot needs no name for the record.
        args.input_dataset_id = args.input_dataset_id or args.dataset_file.stem
        args.input_split = args.input_split or "unknown"
    spec = snn.ExecutionSpec(bundle=network.bundle, seed=args.seed, **input_fields(args, graph))
    feed = open_feed(spec, graph, Options.of(spec, graph), 0)
    model = snn.Model(network.bundle, args.seed, args.backend).to(device)
    if network.weights is not None:
        model.load_weights(network.weights)

    def batches() -> Iterator[dict[str, Any]]:
        for samples in feed.batches():
            inputs, valid = feed.inputs(samples)
            inputs |= {name: whole_tensor(inputs[name], device) for name in feed.protocol["masks"]}
            yield {"inputs": inputs, "mask": None if valid is None else whole_tensor(valid, device)}

    options = {k: cost for k in ("accumulate_pj", "multiply_accumulate_pj") if (cost := getattr(args, k)) is not None}
    if not graph.inputs:
        options |= {"steps": feed.steps, "batch": feed.samples}
    found = snn.profile(model, batches(), seed=args.seed, **options)
    print(json.dumps(found.to_json(), indent=2) if args.json else found)
