"""Draw saved results, one panel for each file.

Example: python -m benchmarks.plot runs/bench/cpu.json runs/bench/cuda.json --out docs/benchmark.png
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from benchmarks import report
from benchmarks.results import Results
from benchmarks.systems import OURS, SYSTEMS

_INK, _FAINT, _ACCENT = "#22272e", "#6e7781", "#d9480f"
_PEERS = {
    "pytorch": ("s", "#1f6fb5"),
    "jax": ("D", "#2b9a7a"),
    "spikingjelly": ("^", "#8a63c7"),
    "snntorch": ("v", "#c9a227"),
    "snnlab": ("P", "#59636e"),
    "brian2": ("X", "#4aa8d8"),
}


def _cases(panels: Sequence[Results], mode: str) -> list[tuple[str, str]]:
    """Each workload in `mode` or, if it is a simulation, in inference."""
    cases = []
    for name in dict.fromkeys(name for results in panels for name in results.workloads):
        cases += [(name, m) for m in (mode, "infer") if any(results.timed(name, m) for results in panels)][:1]
    return cases


def _times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 9.95 else 1 if ratio >= 1 else 2}f}\N{MULTIPLICATION SIGN}"


def _panel(ax: Axes, results: Results, cases: Sequence[tuple[str, str]]) -> None:
    side = {"transform": ax.get_yaxis_transform(), "va": "center", "ha": "center"}
    columns = {"": (1.08, "vs fastest\npeer")}
    if any(results.ours(*case, "graph") for case in cases):
        columns["graph"] = 1.24, "as a CUDA\ngraph"
    for x, heading in columns.values():
        ax.text(x, -0.9, heading, size=8.5, color=_FAINT, **side)
    for y, case in enumerate(cases):
        if y % 2 == 0:
            ax.axhspan(y - 0.5, y + 0.5, color="#f4f6f8", linewidth=0, zorder=0)
        ours, graph, peer = results.ours(*case), results.ours(*case, "graph"), results.fastest_peer(*case)
        if ours and peer:
            ax.plot([ours.median_ms, peer.median_ms], [y, y], color=_ACCENT, alpha=0.25, linewidth=3, zorder=2)
        best = {row.system: row for row in reversed(results.timed(*case))}
        present = [system for system in _PEERS if system in best]
        for i, system in enumerate(present):  # each on its own level, so that equal times stay visible
            (marker, color), level = _PEERS[system], y + 0.17 * (i - (len(present) - 1) / 2)
            ax.scatter(
                best[system].median_ms, level, s=34, c=color, marker=marker, label=SYSTEMS[system].label, lw=0, zorder=3
            )
        if graph:
            ax.scatter(graph.median_ms, y, s=70, c="white", edgecolors=_ACCENT, lw=1.6, label=graph.label, zorder=4)
        if ours:
            ax.scatter(ours.median_ms, y, s=90, c=_ACCENT, label=ours.label, lw=0, zorder=5)
        for variant, (x, _) in columns.items():
            if ratio := results.speedup(*case, variant):
                ax.text(x, y, _times(ratio), size=12, color=_ACCENT, weight="normal" if variant else "bold", **side)
    ax.set(xscale="log", ylim=(len(cases) - 0.5, -0.5))
    ax.margins(x=0.08)
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlabel("milliseconds a batch (log scale; less is better)", size=9, color=_FAINT)
    kind = "GPU" if results.machine.gpu else "CPU"
    ax.set_title(f"{kind}: {results.machine.title}", loc="left", size=11, color=_INK, pad=10)
    ax.grid(axis="x", color="#dde1e6", linewidth=0.7)
    ax.set_axisbelow(True)
    ax.tick_params(length=0, labelcolor=_INK)
    ax.spines[:].set_visible(False)


def draw(panels: Sequence[Results], path: Path, mode: str = "train") -> None:
    cases = _cases(panels, mode)
    if not cases:
        return
    figure = Figure(figsize=(1.6 + 5.6 * len(panels), 1.9 + 0.44 * len(cases)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.05})[0]
    for ax, results in zip(axes, panels, strict=True):
        _panel(ax, results, cases)
    axes[0].set_yticks(range(len(cases)), [name if m == mode else f"{name} (forward)" for name, m in cases], size=11)
    handles = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    labels = sorted(handles, key=lambda label: (not label.startswith(SYSTEMS[OURS].label), label.lower()))
    style = {"frameon": False, "fontsize": 9, "handletextpad": 0.1, "columnspacing": 1.0}
    figure.legend([handles[k] for k in labels], labels, loc="outside lower center", ncols=4 * len(panels), **style)
    figure.suptitle(report.MODES[mode], x=0.01, ha="left", size=13, weight="bold", color=_INK)
    figure.savefig(path, dpi=160)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="JSON files from benchmarks.run")
    parser.add_argument("--out", type=Path, default=Path("benchmark.png"), help="a .png or .svg file")
    parser.add_argument("--mode", choices=list(report.MODES), default="train")
    parser.add_argument("--tables", action="store_true", help="also print each file's tables")
    flags = parser.parse_args()
    panels = [Results.read(path) for path in flags.files]
    if flags.tables:
        print(*map(report.markdown, panels), sep="\n")
    draw(panels, flags.out, flags.mode)


if __name__ == "__main__":
    main()
