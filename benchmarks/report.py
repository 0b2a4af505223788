"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.results import Results, Row
from benchmarks.systems import OURS

MODES = {"train": "Training (forward and backward)", "infer": "Inference"}
_COLUMNS = {"float32": "From float32", "bfloat16": "Under autocast", "serial": "One thread", "graph": "As a CUDA graph"}


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits, never with an exponent."""
    if value is None:
        return "-"
    decimals = 0 if value >= 99.5 else 1 if value >= 9.95 else 2 if value >= 0.995 else 3
    return f"{value:,.{decimals}f}{unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def progress(row: Row) -> str:
    result = figure(row.median_ms, " ms") if row.status == "ok" else f"{row.status}: {row.note}"
    return f"{row.workload:13} {row.mode:6} {row.label:26} {result}"


def rates(results: Results, workload: str) -> str:
    found = next((row.rates_hz for row in results.rows if row.workload == workload and row.rates_hz), {})
    return ", ".join(f"{name} {figure(rate)}" for name, rate in found.items()) or "-"


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.0e}" if value else "0"


def _details(results: Results, mode: str) -> str:
    lines = []
    for name in results.workloads:
        ours = results.ours(name, mode)
        rows = [row for row in results.rows if (row.workload, row.mode) == (name, mode) and row.median_ms]
        for row in sorted(rows, key=lambda row: row.median_ms):
            spread = f"{'-'.join(map(figure, row.quartiles_ms))} ({row.repeats})"
            relative = (
                figure(ours and row.median_ms / ours.median_ms, "x") if row.status == "ok" else row.status.upper()
            )
            timing = figure(row.median_ms), spread, relative, figure(row.peak_mb), figure(row.first_call_s)
            errors = f"{_error(row.loss_error)}, {_error(row.gradient_error)}"
            lines.append([name, row.label, *timing, f"{row.loss:.5g}", errors, row.note])
    header = "Workload", "System", "Median ms", "Quartiles (calls)", "To ours", "Peak MB", "First call s", "Loss"
    return table([*header, "Loss, gradient error", "Configuration"], lines)


def summary(results: Results, modes: Sequence[str]) -> str:
    """Ours against the fastest peer, which runs in float32 whatever our column."""
    present = {(row.system, row.variant) for row in results.rows}
    variants = [variant for variant in _COLUMNS if (OURS, variant) in present]
    lines = []
    for mode in modes:
        for name in results.workloads:
            ours, peer = results.ours(name, mode), results.fastest_peer(name, mode)
            if ours or peer:
                times = figure(ours and ours.median_ms), peer.label if peer else "-", figure(peer and peer.median_ms)
                speedups = (figure(results.speedup(name, mode, variant), "x") for variant in ("", *variants))
                peaks = ", ".join(figure(row and row.peak_mb) for row in (ours, peer))
                lines.append([f"`{name}`", mode, *times, *speedups, peaks])
    header = ["Workload", "Mode", "Ours ms", "Fastest peer", "Its ms", "Speed-up"]
    return table([*header, *(_COLUMNS[variant] for variant in variants), "Peak MB: ours, its"], lines)


def absent(results: Results) -> str:
    """The rows that no comparison counts, grouped by reason."""
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for row in results.rows:
        if row.status != "ok":
            case = row.workload if row.status == "skipped" else f"{row.workload} {row.mode}"
            groups.setdefault((f"{row.label} {row.status}", row.note), {})[case] = None
    return "\n".join(f"- {who} on {', '.join(cases)}: {why}" for (who, why), cases in groups.items())


def markdown(results: Results, ending: str | None = None) -> str:
    """Every row, and then `ending`, which by default compares ours with the fastest peer."""
    machine = results.machine
    modes = [mode for mode in MODES if any(row.mode == mode for row in results.rows)]
    workloads = [[name, text, rates(results, name)] for name, text in results.workloads.items()]
    parts = [
        f"# {machine.title}",
        ", ".join(f"{package} {version}" for package, version in machine.versions.items()) + ".",
        table(["Workload", "Network", "Firing rates, Hz"], workloads),
        *(f"## {MODES[mode]}\n\n{_details(results, mode)}" for mode in modes),
        "Peak memory is what one call adds to its inputs and weights. The first call includes compilation, with caches "
        f"as they were found and {machine.jobs} process{'es' * (machine.jobs > 1)} compiling at a time. Errors are "
        "relative to the first system that ran, normally a peer; for gradients, the worst of their norms.",
        absent(results),
        f"## Against the fastest peer\n\n{summary(results, modes)}" if ending is None else ending,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
