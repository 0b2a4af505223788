"""The results for delays and convolutions as Markdown tables."""

from collections.abc import Iterator

from benchmarks import report
from benchmarks.layers.workloads import LONG_DELAYS, SHORT_DELAYS
from benchmarks.report import figure, table
from benchmarks.results import Results, Row
from benchmarks.systems import OURS


def _comparison(ours: Row, peer: Row) -> list[str]:
    times = figure(ours.median_ms), peer.label, figure(peer.median_ms), figure(peer.median_ms / ours.median_ms, "x")
    share = ours.peak_mb / peer.peak_mb if ours.peak_mb is not None and peer.peak_mb else None
    return [f"`{ours.workload}`", ours.label, *times, f"{figure(ours.peak_mb)}, {figure(peer.peak_mb)}", figure(share)]


def _comparisons(results: Results) -> Iterator[list[str]]:
    """Our default row against each peer's fastest, and our other rows against the fastest of all."""
    for name in results.workloads:
        rows, fastest = results.timed(name, "train"), {}
        for row in (row for row in rows if row.system != OURS):
            fastest.setdefault(row.system, row)
        peers = list(fastest.values())
        for ours in sorted((row for row in rows if row.system == OURS), key=lambda row: row.variant):
            yield from (_comparison(ours, peer) for peer in (peers[:1] if ours.variant else peers))


def _longest_delay(results: Results) -> str:
    short, long = (results.ours(name, "train") for name in (SHORT_DELAYS, LONG_DELAYS))
    if not (short and long):
        return ""
    lines = [
        [f"`{row.workload}`", figure(row.median_ms), figure(row.median_ms / short.median_ms, "x"), figure(row.peak_mb)]
        for row in (short, long)
    ]
    return table(["Workload", "ms", f"To `{SHORT_DELAYS}`", "Peak MB"], lines)


def markdown(results: Results) -> str:
    header = ["Workload", "Ours", "Its ms", "Peer", "Its ms", "Speed-up", "Peak MB: ours, its", "Memory ratio"]
    comparisons = list(_comparisons(results))
    sections = {
        "Against the peers, fastest first": comparisons and table(header, comparisons),
        "The cost of longer delays": _longest_delay(results),
    }
    return report.markdown(results, "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text))
