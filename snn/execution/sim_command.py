"""`snn sim`."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import snn
from snn.errors import SnnError
from snn.execution import flags
from snn.execution.input_flags import add_input_flags, input_fields


def _assignment(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, got {text!r}")


def _spike_edit(text: str) -> tuple[str, str, float]:
    kind, _, rest = text.partition(":")
    if kind not in ("drop", "add"):
        raise argparse.ArgumentTypeError(f"expected drop:POPULATION=PROBABILITY or add:POPULATION=HZ, got {text!r}")
    return kind, *_assignment(rest)


def _sim_parser() -> argparse.ArgumentParser:
    parser = flags.command_parser(
        "sim",
        "Simulate a network. Writes outputs.npz, recording.npz, metrics.json\n"
        "and, if asked, spike_times.npz and weights.npz.",
        "snn sim --bundle ping --poisson-protocol fixed-rate --input-rate 50 --t-ms 500 --out-dir runs/ping",
        "snn sim --load-weights runs/train/last.ckpt --input-file spikes.npy --out-dir runs/replayed",
        "snn sim --bundle brunel --t-ms 1000 --spike-times E I --out-dir runs/brunel",
        "snn sim --bundle plastic --t-ms 9000 --weights-every-ms 500 --save-weights learned.ckpt --out-dir runs/stdp",
    )
    add = parser.add_argument
    add("--bundle", type=Path, metavar="DIR", help="a bundle folder (default: the one in --load-weights)")
    text = "a training checkpoint; its encoder, --t-ms and --input-rate become the defaults for a snapshot"
    add("--load-weights", type=Path, metavar="CKPT", help=text)
    flags.add_run_flags(parser)
    text = "none, observables (default), full, or observable names and signal ids"
    add("--recording", nargs="+", default=["observables"], metavar="WHAT", help=text)
    text = "populations whose spikes to keep as events, which take far less memory than a recording"
    add("--spike-times", nargs="+", action="extend", default=[], metavar="POPULATION", help=text)
    add("--load-runtime-state", type=Path, metavar="FILE", help="continue from a saved state")
    add("--save-runtime-state", type=Path, metavar="FILE", help="save the final state")
    add = parser.add_argument_group("plastic weights").add_argument
    add("--weights-every-ms", type=float, metavar="MS", help="keep a copy of them this often, in weights.npz")
    text = "save the network with those that a run of one sample leaves, for --load-weights"
    add("--save-weights", type=Path, metavar="CKPT", help=text)
    add_input_flags(parser)
    add = parser.add_argument_group("interventions (repeatable)").add_argument
    text = "drop:POPULATION=PROBABILITY or add:POPULATION=HZ"
    add("--intervention", type=_spike_edit, action="append", default=[], metavar="EDIT", help=text)
    text = "multiply a projection's weights"
    add("--scale-projection", type=_assignment, action="append", default=[], metavar="ID=FACTOR", help=text)
    text = "keep a plastic projection's weights as they are"
    add("--freeze-weights", action="append", default=[], metavar="ID", help=text)
    return parser


def _simulate(args: argparse.Namespace) -> "snn.ExecutionResult":
    from snn.execution.sources import load_network

    flags.import_modules(args.imports)
    network = load_network(args.bundle, args.load_weights)
    graph = network.bundle.graph
    if args.dataset_file:
        flags.encode_as_trained(args, network.protocol)
    del network  # `simulate` reads the weights again, and they may take gigabytes
    kinds: dict[str, Any] = {"drop": snn.DropSpikes, "add": snn.AddPoissonSpikes}
    edits = [kinds[kind](name, value, args.seed + i) for i, (kind, name, value) in enumerate(args.intervention)]
    scales = [snn.ScaleProjection(*scale) for scale in args.scale_projection]
    spec = snn.ExecutionSpec(
        bundle=args.bundle,
        checkpoint=args.load_weights,
        runtime_state=args.load_runtime_state,
        seed=args.seed,
        device=args.device,
        backend=args.backend,
        recording=args.recording[0] if len(args.recording) == 1 else args.recording,
        spike_times=args.spike_times,
        weights_every=None if args.weights_every_ms is None else args.weights_every_ms * snn.ms,
        interventions=[*edits, *scales, *map(snn.FreezeWeights, args.freeze_weights)],
    )
    spec = replace(spec, **input_fields(args, graph))
    if args.save_weights:
        _check_one_set_of_weights(spec, graph)
    return snn.simulate(spec, progress=True)


def _check_one_set_of_weights(spec: "snn.ExecutionSpec", graph: "snn.Graph") -> None:
    from snn.execution.feeds import open_feed
    from snn.execution.options import Options

    if not graph.plastic:
        raise SnnError(f"--save-weights: network {graph.name!r} has no plastic projection, so its weights never change")
    if (samples := open_feed(spec, graph, Options.of(spec, graph), 0).samples) > 1:
        raise SnnError(
            f"--save-weights: each of the run's {samples:,} samples would learn its own weights; run one sample "
            "(--n-batch 1 for Poisson input), or keep them all with --save-runtime-state"
        )


_SAVERS: dict[str, Callable[["snn.ExecutionResult", Path], object]] = {
    "--save-runtime-state": lambda result, path: snn.save_runtime_state(path, result.runtime_state),
    "--save-weights": lambda result, path: result.learned_model().save(path),
}
"""The flags that name a file of their own, and how to write each."""


def _names_in_folder(files: Mapping[str, Path], root: Path) -> dict[str, str]:
    """Check the files that flags name. Returns, by flag, the names of those inside the run's folder."""
    from snn.execution.result import RUN_FILES

    names, paths = {}, {flag: file.resolve() for flag, file in files.items()}
    for flag, path in paths.items():
        if root.is_relative_to(path):
            raise SnnError(f"{flag} needs a file name, but {files[flag]} is a folder")
        if path.is_relative_to(root):
            names[flag] = path.relative_to(root).as_posix()
        if names.get(flag) in RUN_FILES or list(paths.values()).count(path) > 1:
            raise SnnError(f"{flag} needs a file of its own, but {files[flag]} holds results")
    return names


def _simulate_into_folder(args: argparse.Namespace) -> "snn.ExecutionResult":
    """Claim the outputs, simulate, and write. A state or weights inside the folder arrive together with the results."""
    from snn.execution.result import optional_results, simulation_folder
    from snn.graph.bundle import FILES as BUNDLE_FILES
    from snn.storage import atomic_write, output_file

    sources = [args.load_weights, args.load_runtime_state, args.input_file, args.event_file, args.dataset_file]
    sources += [args.bundle / name for name in BUNDLE_FILES] if args.bundle else []
    named = {"--save-runtime-state": args.save_runtime_state, "--save-weights": args.save_weights}
    files = {flag: file for flag, file in named.items() if file}
    inside = _names_in_folder(files, args.out_dir.resolve())
    with ExitStack() as claims:
        for file in files.values():
            claims.enter_context(output_file(file, overwrite=args.overwrite, sources=sources))
        claim = simulation_folder(
            args.out_dir,
            overwrite=args.overwrite,
            sources=sources,
            optional=optional_results(args.spike_times, args.weights_every_ms),
            named=inside.values(),
        )
        folder = claims.enter_context(claim)
        result = _simulate(args)
        for flag, file in files.items():
            if flag not in inside:  # It is written now, and put in place after the folder's files.
                _SAVERS[flag](result, claims.enter_context(atomic_write(file)))
        with folder.writing() as draft:
            result.write_draft(draft, folder.path)
            for flag, name in inside.items():
                _SAVERS[flag](result, draft / name)
    return result


def main(argv: Sequence[str]) -> None:
    parser = _sim_parser()
    args = parser.parse_args(argv)
    if not args.bundle and not args.load_weights:
        parser.error("give --bundle, --load-weights or both")
    result = _simulate_into_folder(args)
    metrics, protocol = result.metrics, result.metrics["execution_protocol"]
    samples, duration = protocol["dataset"]["sample_cap"], protocol["timing"]["duration_ms"]
    print(f"{samples:,} x {duration:g} ms in {metrics['wall_seconds']:.2f} s on the {metrics['backend']} backend")
    for name, rate in metrics["rates_hz"].items():
        kept = f", {len(result.spike_times[name].steps):,} spike times" if name in result.spike_times else ""
        print(f"  {name}: {rate:.3g} Hz{kept}")
    print(f"wrote {args.out_dir}")
    learning = result.model.bundle.graph.plastic.keys() - set(args.freeze_weights)
    if learning and not (result.weights or args.save_weights or args.save_runtime_state):
        flags_that_keep = "--save-weights, --weights-every-ms or --save-runtime-state"
        print(f"note: the plastic weights were not kept; for that, give {flags_that_keep}", file=sys.stderr)
