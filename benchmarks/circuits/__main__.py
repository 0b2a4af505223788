"""Time large sparse circuits beside other simulators. Writes DEVICE.json after every row, then DEVICE.md.

Example: python -m benchmarks.circuits --workloads brunel coba-4k --systems snnfuse brian2
"""

import argparse
import sys
from pathlib import Path

from benchmarks.circuits import report
from benchmarks.circuits.cases import WORKLOADS, plan
from benchmarks.circuits.parent import ROOT, measure
from benchmarks.circuits.systems import SYSTEMS
from benchmarks.harness import complete
from benchmarks.results import Machine, Results
from benchmarks.worker import cores

APART = {name: system for name, system in SYSTEMS.items() if system.environment}


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.circuits", description=__doc__, formatter_class=style)
    add = parser.add_argument
    for flag, names in (("--workloads", WORKLOADS), ("--systems", SYSTEMS)):
        add(flag, nargs="+", choices=list(names), default=list(names), help="default: all")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu; with cuda, only snnfuse runs")
    add("--threads", type=int, default=cores(), help="CPU threads for every system (default: all cores)")
    add("--timeout", type=float, default=1800, help="seconds allowed for a row (default: 1800)")
    add("--out", type=Path, default=Path("runs/circuits"), help="default: runs/circuits")
    add("--update", action="store_true", help="keep the rows in DEVICE.json that this run does not measure again")
    for name, system in APART.items():
        python = f"{system.environment}/bin/python"
        add(f"--{name}-python", default=str(ROOT / python), help=f"a Python with {system.label} (default: {python})")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    workloads = {name: workload for name, workload in WORKLOADS.items() if name in flags.workloads}
    cases = list(plan(workloads, flags.systems, flags.threads, flags.device))
    if not 1 <= flags.threads <= cores():
        parser.error(f"--threads must be from 1 to the {cores()} cores at hand, not {flags.threads}")
    if not cases:
        parser.error(f"none of these systems runs any of these workloads on {flags.device}")

    path = flags.out / f"{flags.device}.json"
    machine = Machine.here(flags.device, flags.threads, jobs=1, packages=("torch", "triton", "numba"))
    try:
        results = Results.resume(path, machine) if flags.update else Results(machine, {})
    except ValueError as error:
        parser.error(str(error))
    results.workloads.update({name: workload.model.describe() for name, workload in workloads.items()})
    pythons = {name: getattr(flags, f"{name}_python") for name in APART}
    for row, versions in measure(cases, pythons, flags.timeout, results.rows):
        results.put(row)
        results.machine.versions.update(versions)
        results.write(path)
        print(report.progress(row), file=sys.stderr, flush=True)

    text = report.markdown(results)
    path.with_suffix(".md").write_text(text)
    print(f"{text}\nWrote {path} and .md")
    return 0 if complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
