"""NEST's rate and variability in Brunel's four regimes: `.venv-nest/bin/python -m benchmarks.circuits.regimes`."""

import argparse

import numpy as np

from benchmarks.circuits.models import Brunel
from benchmarks.report import table
from benchmarks.worker import cores

REGIMES = {
    "Synchronous regular": (3, 2),
    "Synchronous irregular, fast": (6, 4),
    "Asynchronous irregular": (5, 2),
    "Synchronous irregular, slow": (4.5, 0.9),
}


def variability(times: np.ndarray, cells: np.ndarray, least_intervals: int) -> float:
    """The coefficient of variation of a cell's intervals, averaged over the cells that have enough of them."""
    order = np.lexsort((times, cells))
    intervals = map(np.diff, np.split(times[order], np.flatnonzero(np.diff(cells[order])) + 1))
    return float(np.mean([gaps.std() / gaps.mean() for gaps in intervals if len(gaps) >= least_intervals] or np.nan))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--settle-ms", type=float, default=200, help="left out at the start (default: 200)")
    add("--duration-ms", type=float, default=1000, help="measured after that (default: 1000)")
    add("--least-intervals", type=int, default=2, help="that a cell needs to count in the variability (default: 2)")
    add("--seed", type=int, default=0)
    flags = parser.parse_args()

    from benchmarks.circuits.systems.nest_kernel import spikes_of

    lines = []
    for name, (g, eta) in REGIMES.items():
        model = Brunel(g=g, eta=eta, seed=flags.seed)
        times, cells = spikes_of(model, "E", flags.settle_ms, flags.duration_ms, cores())
        rate_hz = 1000 * len(times) / model.sizes["E"] / flags.duration_ms
        variation = variability(times, cells, flags.least_intervals)
        lines.append([name, f"{g:g}", f"{eta:g}", f"{rate_hz:.2f}", f"{variation:.3f}"])
    print(table(["Regime", "g", "eta", "Excitatory rate, Hz", "CV of intervals"], lines))


if __name__ == "__main__":
    main()
