"""The circuits' results as Markdown tables."""

from collections.abc import Iterator

from benchmarks.circuits.models import Microcircuit
from benchmarks.circuits.systems import SYSTEMS
from benchmarks.report import figure, table
from benchmarks.results import Results, Row
from benchmarks.systems import OURS


def label(row: Row) -> str:
    return SYSTEMS[row.system].label + (", one thread" if row.variant else "")


def _seconds(row: Row | None) -> str:
    return figure(row.median_ms / 1000 if row and row.median_ms else None)


def _remark(row: Row) -> str:
    if row.status == "disagrees":
        return f"**Disagrees with {SYSTEMS[row.checked_against].label}**, so not compared. {row.note}"
    if row.mode == "train" and row.rates_hz:
        return f"{row.note}; cells fire at {figure(row.rates_hz['h0'])} Hz"
    return row.note if row.status == "ok" else f"**{row.status.capitalize()}**: {row.note}"


def progress(row: Row) -> str:
    return f"{row.workload:13} {label(row):22} {_seconds(row):>7} s  {_remark(row)}"


def _details(results: Results, mode: str) -> str:
    lines = []
    for row in (row for row in results.rows if row.mode == mode):
        quartiles = " to ".join(figure(ms / 1000) for ms in row.quartiles_ms or ()) or "-"
        figures = map(figure, (row.first_call_s, row.peak_mb, row.loss))
        lines.append([f"`{row.workload}`", label(row), _seconds(row), quartiles, *figures, _remark(row)])
    time, build, loss = ("Wall s", "Build, s", "Rate, Hz") if mode == "simulate" else ("s", "First call, s", "Loss")
    return table(["Workload", "System", time, "Quartiles", build, "Peak MB", loss, "Notes"], lines) if lines else ""


def _summary(results: Results) -> str:
    lines = []
    for name, mode in dict.fromkeys((row.workload, row.mode) for row in results.rows):
        if peer := results.fastest_peer(name, mode):
            speedup = figure(results.speedup(name, mode), "x")
            lines.append([f"`{name}`", _seconds(results.ours(name, mode)), label(peer), _seconds(peer), speedup])
    return table(["Workload", "snnfuse, s", "Fastest peer", "Its s", "Speed-up"], lines) if lines else ""


def _scaling(results: Results) -> Iterator[list[str]]:
    for name in results.workloads:
        one, many = results.ours(name, "simulate", "serial"), results.ours(name, "simulate")
        if one and many:
            yield [
                f"`{name}`: {results.machine.threads} threads against one",
                figure(one.median_ms / many.median_ms, "x"),
            ]
    for names in ("coba-4k", "coba-40k"), ("coba-40k", "coba-400k"):
        small, large = (results.ours(name, "simulate") for name in names)
        if small and large:
            less, more = (row.peak_mb - row.imports_mb for row in (small, large))
            what = f"`{names[1]}` against `{names[0]}`"
            yield [f"{what}: time", figure(large.median_ms / small.median_ms, "x")]
            yield [
                f"{what}: peak memory above the imports",
                f"{figure(more / less)}x ({figure(more)} and {figure(less)} MB)",
            ]


def _microcircuit_rates(results: Results) -> str:
    published = {name: layer.published_hz for name, layer in Microcircuit.layers.items()}
    lines = [["Published", *(f"{rate:g}" for rate in published.values()), "-"]]
    for row in (row for row in results.rows if row.workload == "microcircuit" and row.rates_hz):
        worst = max(abs(row.rates_hz[name] / rate - 1) for name, rate in published.items())
        lines.append([label(row), *(figure(row.rates_hz[name]) for name in published), f"{worst:.1%}"])
    return table(["Rate, Hz", *published, "Largest difference"], lines) if len(lines) > 1 else ""


def markdown(results: Results) -> str:
    machine, scaling = results.machine, list(_scaling(results))
    sections = {
        "Against the fastest peer": _summary(results),
        "One simulated second": _details(results, "simulate"),
        "Training (forward and backward)": _details(results, "train"),
        f"How {SYSTEMS[OURS].label} scales": scaling and table(["What", "Result"], scaling),
        "The microcircuit's rates": _microcircuit_rates(results),
    }
    parts = [
        f"# {machine.title}",
        ", ".join(f"{package} {version}" for package, version in machine.versions.items()) + ".",
        table(["Workload", "Network"], ([f"`{name}`", text] for name, text in results.workloads.items())),
        "Times are medians. A simulation's are scaled from the stretches that its notes give, and leave out building. "
        "That runs from the end of the imports to the first step: Brian2 and BrainPy compile in it, and snnfuse finds "
        "its kernels cached. Peak memory is the resident memory of the whole process, which for Brian2 is its compiled "
        "program, and leaves out a GPU's. NEST is the only peer with a script for the microcircuit.",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    return "\n\n".join(parts) + "\n"
