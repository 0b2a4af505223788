"""Training speed on random shapes and activity levels, against the PyTorch loop and JAX. Worst ratio first.

Example: python -m benchmarks.sweep --seed 1
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.harness import Settings, complete, measure
from benchmarks.results import Results
from benchmarks.systems import OURS, SYSTEMS
from benchmarks.workloads import Lif

_MAX_PRODUCTS = 3e9  # multiply-adds in a dense forward pass; keeps a peer's call under about half a second


def draw_shapes(seed: int, count: int) -> list[Lif]:
    """Each quantity covers its whole range, ends included, in an order of its own. A sixth have continuous input."""
    rng = np.random.default_rng(seed)

    def spread(low: float, high: float, n: int = count) -> list[float]:
        places = np.linspace(0, 1, n)
        places[1:-1] += rng.uniform(-0.5, 0.5, max(n - 2, 0)) / n
        return rng.permutation(low * (high / low) ** places).tolist()

    densities = [*spread(0.001, 0.5, count - count // 6), *[None] * (count // 6)]
    recurrent = rng.permutation(count) % 2 == 0
    columns = spread(20, 1000), spread(16, 800), spread(10, 2000), spread(1, 256), spread(0.001, 0.5)
    shapes = []
    for i, (inputs, size, steps, batch, activity) in enumerate(zip(*columns, strict=True)):
        inputs, size, batch = round(inputs) | 1, round(size) | 1, round(batch)
        steps = min(round(steps), max(10, int(_MAX_PRODUCTS / (batch * size * (inputs + size)))))
        sizes = {"inputs": inputs, "sizes": (size,), "classes": 10, "steps": steps, "batch": batch}
        firing = {"density": densities[i], "activity": activity, "recurrent": bool(recurrent[i])}
        shapes.append(Lif(name=f"shape{i}", seed=seed * count + i, **sizes, **firing))
    return shapes


def ratios(results: Results, peers: list[str]) -> str:
    lines = []
    for name in sorted(results.workloads, key=lambda name: results.speedup(name, "train") or 0):
        best = {row.system: row.median_ms for row in reversed(results.timed(name, "train")) if row.system != OURS}
        ours = results.ours(name, "train")
        firing = report.figure(ours and 100 * ours.rates_hz["h0"] * Lif.dt_ms / 1000, "%")
        times = map(report.figure, (ours and ours.median_ms, *map(best.get, peers)))
        speedups = [report.figure(results.speedup(name, "train", variant), "x") for variant in ("", "float32")]
        lines.append([*speedups, name, results.workloads[name], firing, *times])
    times = (f"{SYSTEMS[system].label} ms" for system in (OURS, *peers))
    return report.table(["Speed-up", "From float32", "Name", "Network", "Firing", *times], lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="draws other shapes (default: 0)")
    parser.add_argument("--count", type=int, default=36, help="how many shapes (default: 36)")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run only the shapes with these numbers")
    parser.add_argument("--peers", nargs="*", choices=["pytorch", "jax"], default=["pytorch", "jax"])
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="default: runs/bench")
    Settings.add_flags(parser, seconds=0.5)
    flags = parser.parse_args()
    settings = Settings.from_flags(flags)

    shapes = [shape for i, shape in enumerate(draw_shapes(flags.seed, flags.count)) if i in (flags.only or [i])]
    results = Results(settings.machine, {shape.name: shape.describe() for shape in shapes})
    for row in measure(shapes, [OURS, *flags.peers], ["train"], settings):
        results.rows.append(row)
        results.write(flags.out / f"sweep-{settings.device}-{flags.seed}.json")
        print(report.progress(row), file=sys.stderr, flush=True)
    heading = f"Training on {results.machine.title}, seed {flags.seed}, against the faster peer"
    print(heading, ratios(results, flags.peers), report.absent(results), sep="\n\n")
    return 0 if complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
