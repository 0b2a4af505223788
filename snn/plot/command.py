"""`snn plot`: every picture that a folder has the data for."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from snn import plot
from snn.errors import SnnError
from snn.execution import flags
from snn.plot.canvas import plain
from snn.plot.diagram import natural_size
from snn.plot.files import made_by_matplotlib, save_figures
from snn.plot.signals import is_spikes
from snn.storage import OutputFolder, check_format, read_arrays, read_json

if TYPE_CHECKING:
    from snn.graph import Graph

Pictures = Iterator[tuple[str, Any]]
"""File names and their figures."""

_NAMES = ("raster", "rate", "voltage", "weights", "learning_curves", "confusion_matrix", "circuit")
_MOST_ROWS = 8


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "plot",
        "Draw what a folder holds: spikes, rates, voltages and plastic weights from `snn sim`,\n"
        "learning curves and the confusion matrix from training, and the circuit of either,\n"
        "of a bundle or of a checkpoint.",
        "snn plot runs/demo",
        "snn plot runs/sim --sample 3 --out-dir figures --format pdf",
    )
    text = "a simulation, a training run, a bundle or a .ckpt file"
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help=text)
    flags.add_output_flags(parser, "default: RUN_DIR/plots, or plots/NAME beside NAME.ckpt", required=False)
    parser.add_argument("--sample", type=int, default=0, help="which of a simulation's batch to draw (default 0)")
    parser.add_argument("--format", default="png", choices=("png", "pdf", "svg"))
    flags.add_import_flag(parser)
    args = parser.parse_args(argv)
    flags.import_modules(args.imports)

    if args.run_dir.is_dir():
        usual, pictures = args.run_dir / "plots", _pictures(args.run_dir, args.sample)
    elif args.run_dir.suffix == ".ckpt":
        # In a folder of its own, the picture cannot replace those of the training run that holds the checkpoint.
        usual, pictures = args.run_dir.parent / "plots" / args.run_dir.stem, _checkpoint_pictures(args.run_dir)
    else:
        expected = "the folder of a simulation, a training run or a bundle, or a .ckpt file"
        raise SnnError(f"{args.run_dir}: expected {expected}")
    with OutputFolder(
        args.out_dir or usual,
        [f"{name}.{args.format}" for name in _NAMES],
        overwrite=args.overwrite,
        recognise=lambda file: file.parent == usual.resolve() and made_by_matplotlib(file),
    ) as folder:
        figures = {f"{name}.{args.format}": figure for name, figure in pictures}
        if not figures:
            expected = "recording.npz, metrics.csv, last.ckpt or a bundle"
            raise SnnError(f"nothing to draw in {args.run_dir}: expected {expected}")
        print(*save_figures(folder, figures, dpi=150), sep="\n")


def _pictures(folder: Path, sample: int) -> Pictures:
    record = folder / "metrics.json"
    metrics = read_json(record) if record.exists() or (folder / "recording.npz").exists() else {}
    if not isinstance(metrics, dict):
        raise SnnError(f"{record} is not the record of a run")
    graph = _graph(folder, metrics)
    if (folder / "recording.npz").exists():
        yield from _activity(folder, metrics, graph, sample)
    if "weights_every_ms" in metrics.get("simulation", {}):
        yield "weights", _weights(folder, sample)
    if (folder / "metrics.csv").exists():
        yield "learning_curves", plot.learning_curves(folder, ax=_panels(6.4, 4)[0]).figure
    if "confusion_matrix" in metrics:
        yield "confusion_matrix", plot.confusion_matrix(metrics["confusion_matrix"], ax=_panels(5.6, 4.6)[0]).figure
    if graph is not None:
        yield "circuit", _circuit(graph)


def _checkpoint_pictures(file: Path) -> Pictures:
    from snn.execution.sources import load_network

    yield "circuit", _circuit(load_network(None, file).bundle.graph)


def _circuit(graph: "Graph") -> Any:
    return plot.circuit(graph, ax=_panels(*natural_size(graph))[0]).figure


def _activity(folder: Path, metrics: dict[str, Any], graph: "Graph | None", sample: int) -> Pictures:
    from snn.execution.result import RUN_FORMAT
    from snn.execution.spike_file import load_spike_times

    check_format(folder / "metrics.json", metrics.get("format"), RUN_FORMAT)
    try:
        dt_ms = metrics["execution_protocol"]["timing"]["dt_ms"]
    except (KeyError, TypeError):
        raise SnnError(f"{folder / 'metrics.json'} lacks execution_protocol.timing.dt_ms") from None
    known = {} if graph is None else {**graph.signals, **graph.observables}
    spikes: dict[str, Any] = {}
    voltages = {}
    for name, value in read_arrays(folder / "recording.npz").items():
        if name in known:  # its id names the population, and merges a signal that was recorded under two names
            label, kind = known[name].id, known[name].signal_type
        else:
            label, kind = name, "spikes" if is_spikes(name, value) else "voltage" if name.endswith("voltage") else ""
        if value.ndim >= 3 and kind == "spikes":
            spikes[label] = value
        elif value.ndim >= 3 and kind == "voltage":
            voltages[label] = value
    if "spike_times" in metrics.get("simulation", {}):
        # Time counts from the start of this run, as it does for the recordings.
        spikes |= {f"{name}.spikes": replace(x, first_step=0) for name, x in load_spike_times(folder).items()}
    if spikes:
        yield "raster", plot.raster(spikes, dt_ms=dt_ms, sample=sample, ax=_panels(9, 4.5)[0]).figure
        top, bottom = _panels(9, 6, 2)
        plot.population_rate(spikes, dt_ms=dt_ms, sample=sample, ax=top)
        yield "rate", plot.spectrum(spikes, dt_ms=dt_ms, ax=bottom).figure
    if voltages:
        names = list(voltages)[:_MOST_ROWS]
        for name, ax in zip(names, _panels(9, 1 + 2 * len(names), len(names)), strict=True):
            plot.voltage({name: voltages[name]}, dt_ms=dt_ms, sample=sample, ax=ax)
        yield "voltage", ax.figure
    if not spikes and not voltages:
        print(
            "the run recorded no spikes or voltages; simulate with --spike-times or --recording full", file=sys.stderr
        )


def _weights(folder: Path, sample: int) -> Figure:
    from snn.execution.weight_file import load_weight_samples

    shown = list(load_weight_samples(folder).items())[:_MOST_ROWS]
    figure = Figure((10, 1 + 2.5 * len(shown)), layout="constrained")
    rows = figure.subplots(len(shown), 2, squeeze=False, width_ratios=(2, 1))
    for (name, weights), (left, right) in zip(shown, rows, strict=True):
        plot.weight_course(weights, sample=sample, ax=left).set_title(plain(name), loc="left")
        plot.weight_histogram(weights, sample=sample, ax=right)
    return figure


def _graph(folder: Path, metrics: dict[str, Any]) -> "Graph | None":
    """The graph in the folder or, for a simulation, where its record points, if that is still the one that ran."""
    from snn.execution.sources import load_network

    if (folder / "manifest.json").exists():
        return load_network(folder, None).bundle.graph
    request = metrics.get("simulation", {})
    source = request.get("bundle", {})
    try:
        if source.get("kind") == "checkpoint":
            graph = load_network(None, request["checkpoint"]["path"]).bundle.graph
        elif source:
            graph = load_network(source.get("path", folder / "bundle"), None).bundle.graph
        elif (folder / "last.ckpt").exists():
            return load_network(None, folder / "last.ckpt").bundle.graph
        else:
            return None
        if not graph.has_digest(source["graph_digest"]):
            raise SnnError("the network was changed after the run")
    except SnnError as error:
        print(f"no circuit diagram: {error}", file=sys.stderr)
        return None
    return graph


def _panels(width: float, height: float, rows: int = 1) -> list[Axes]:
    return list(Figure((width, height), layout="constrained").subplots(rows, squeeze=False)[:, 0])
