"""`snn train`: a bundle and a snapshot in, a run folder out."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from snn.errors import SnnError
from snn.execution import flags


def _parser() -> argparse.ArgumentParser:
    parser = flags.command_parser(
        "train",
        "Train a bundle by its recipe. Leaves last.ckpt, best.ckpt, metrics.csv and metrics.json.",
        "snn train --bundle digits.bundle --out-dir runs/digits --epochs 10 \\",
        "  --dataset-file data/train.npz --validation-file data/validation.npz --dataset-encoder rate-poisson \\",
        "  --input-dataset-id digits --input-split train --dataset-target-id label --t-ms 100 --input-rate 200",
    )
    parser.add_argument("--bundle", type=Path, required=True, metavar="DIR", help="a bundle with a training recipe")
    flags.add_run_flags(parser)
    flags.add_dataset_flags(parser, training=True)
    add = parser.add_argument_group("dense arrays, in place of a snapshot").add_argument
    add("--input-file", type=Path, metavar="FILE", help="(time, samples, channels) inputs, as NPY or NPZ")
    add("--target-file", type=Path, metavar="FILE", help="their targets, as NPY or NPZ")
    add = parser.add_argument_group("training").add_argument
    add("--validation-file", type=Path, metavar="NPZ", help="a snapshot to select on, encoded like --dataset-file")
    add("--epochs", type=int, metavar="N", help="the total, resumed epochs included (default: the recipe's)")
    add("--batch-size", type=int, metavar="N", help="samples an update, over all devices (default 32)")
    add("--monitor", metavar="METRIC", help="what selects best.ckpt (default: val_loss, or else train_loss)")
    add("--patience", type=int, metavar="N", help="stop after N epochs without a better --monitor")
    add("--resume", nargs="?", const="last", metavar="CKPT", help="continue a run (default: from DIR/last.ckpt)")
    add("--load-weights", type=Path, metavar="CKPT", help="start a new run from a checkpoint's weights")
    add("--devices", type=int, metavar="N", help="train on N devices with DDP")
    add("--precision", default="32-true", choices=("32-true", "bf16-mixed", "16-mixed"))
    add("--workers", type=int, default=0, metavar="N", help="loader processes (default 0)")
    add("--tensorboard", action=argparse.BooleanOptionalAction, default=True, help="log to DIR/tensorboard")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    flags.import_modules(args.imports)

    from snn.execution.sources import load_network
    from snn.execution.spec import ExecutionSpec
    from snn.inputs import load_dense_array_bindings, load_target_array_bindings
    from snn.training.request import train

    bundle = load_network(args.bundle, None).bundle
    if bundle.training is None:
        raise SnnError(f"{args.bundle} has no training recipe; write it with snn.compile(net, training=TrainSpec(...))")
    resumed = args.out_dir / f"{args.resume}.ckpt" if args.resume in ("last", "best") else args.resume
    spec = ExecutionSpec(bundle=bundle, seed=args.seed, device=args.device, backend=args.backend, checkpoint=resumed)
    if args.input_file or args.target_file:
        if args.dataset_file or args.validation_file or not (args.input_file and args.target_file):
            raise SnnError("give either --input-file with --target-file, or snapshots (--dataset-file), not a mix")
        if args.time_shift_ms or args.channel_dropout or args.dataset_mask_key:
            raise SnnError("--time-shift-ms, --channel-dropout and --dataset-mask-key need a snapshot (--dataset-file)")
        unused = ("dataset_encoder", "dataset_target_id", "max_samples", "input_shuffle", "t_ms", "input_rate")
        flags.note_unused(args, unused, "--input-file")
        spec = replace(
            spec,
            input_bindings=load_dense_array_bindings(args.input_file, bundle.graph),
            target_bindings=load_target_array_bindings(args.target_file, bundle.training),
            protocol={"dataset": {"identity": args.input_dataset_id, "split": args.input_split}},
        )
    else:
        if checkpoint := resumed or args.load_weights:
            flags.encode_as_trained(args, load_network(None, checkpoint).protocol)
        binding = flags.dataset_binding(args, bundle.graph)
        held_out = replace(binding, path=args.validation_file, split="validation", sample_cap=None, shuffle=False)
        spec = replace(spec, dataset_binding=binding, validation_binding=held_out if args.validation_file else None)
    result = train(
        spec,
        out_dir=args.out_dir,
        overwrite=args.overwrite,
        epochs=args.epochs,
        batch_size=args.batch_size,
        workers=args.workers,
        monitor=args.monitor,
        patience=args.patience,
        initial_weights=args.load_weights,
        tensorboard=args.tensorboard,
        trainer={"precision": args.precision} | ({} if args.devices is None else {"devices": args.devices}),
    )
    if best := result.metrics["best"]:
        monitor = result.metrics["monitor"]
        print(f"best {monitor} {best[monitor]:.4g} in epoch {best['epoch']}: {result.best_checkpoint}")
