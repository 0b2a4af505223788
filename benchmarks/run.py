"""Time ours beside its peers. Writes DEVICE.json after every row, then DEVICE.md and DEVICE.png.

Example: python -m benchmarks.run --workloads rlif lif --systems snnfuse pytorch jax --modes train
"""

import argparse
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Settings, complete, measure
from benchmarks.results import Results
from benchmarks.systems import systems_for
from benchmarks.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    systems = systems_for(WORKLOADS.values())
    for flag, names in (("--workloads", WORKLOADS), ("--systems", systems), ("--modes", report.MODES)):
        parser.add_argument(flag, nargs="+", choices=list(names), default=list(names), help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="default: runs/bench")
    parser.add_argument("--no-plot", action="store_true", help="write no DEVICE.png, which needs matplotlib")
    Settings.add_flags(parser, seconds=1.5)
    flags = parser.parse_args()
    settings = Settings.from_flags(flags)

    workloads = [workload for name, workload in WORKLOADS.items() if name in flags.workloads]
    results = Results(settings.machine, {workload.name: workload.describe() for workload in workloads})
    path = flags.out / f"{settings.device}.json"
    results.write(path)
    for row in measure(workloads, flags.systems, flags.modes, settings):
        results.rows.append(row)
        results.write(path)
        if row.status != "skipped":
            print(report.progress(row), file=sys.stderr, flush=True)

    text = report.markdown(results)
    path.with_suffix(".md").write_text(text)
    print(text, flush=True)

    if not flags.no_plot:
        from benchmarks.plot import draw  # here, because every worker imports this module

        draw([results], path.with_suffix(".png"), "train" if "train" in flags.modes else "infer")
    print(f"Wrote {path}, and the files beside it")
    return 0 if complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
