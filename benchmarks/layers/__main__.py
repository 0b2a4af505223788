"""Time training with learned delays and with convolutions. Writes DEVICE.json after every row, then DEVICE.md.

Example: python -m benchmarks.layers --workloads nmnist --systems snnfuse snntorch
"""

import argparse
import sys
from pathlib import Path

from benchmarks.harness import Settings, complete, measure
from benchmarks.layers import report
from benchmarks.layers.workloads import LONG_DELAYS, SHORT_DELAYS, WORKLOADS
from benchmarks.report import progress
from benchmarks.results import Results
from benchmarks.systems import OURS, systems_for


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__, formatter_class=style)
    add = parser.add_argument
    for flag, names in (("--workloads", WORKLOADS), ("--systems", systems_for(WORKLOADS.values()))):
        add(flag, nargs="+", choices=list(names), default=list(names), help="default: all")
    add("--out", type=Path, default=Path("runs/layers"), help="default: runs/layers")
    add("--update", action="store_true", help="keep the rows in DEVICE.json that this run does not measure again")
    Settings.add_flags(parser, seconds=3.0)
    return parser


def _rounds(workloads: list[str], systems: list[str]) -> list[tuple[str, list[str]]]:
    """Each workload with its peers and then with ours, so that ours is checked against one of them."""
    rounds = []
    for name in (name for name in WORKLOADS if name in workloads):
        able = [system for system in systems_for([WORKLOADS[name]]) if system in systems]
        peers = [system for system in able if system != OURS and name not in (SHORT_DELAYS, LONG_DELAYS)]
        rounds += [(name, group) for group in (peers, [OURS] if OURS in able else []) if group]
    return rounds


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    settings, rounds = Settings.from_flags(flags), _rounds(flags.workloads, flags.systems)
    if not rounds:
        parser.error("none of these systems runs any of these workloads")
    path = flags.out / f"{settings.device}.json"
    try:
        results = Results.resume(path, settings.machine) if flags.update else Results(settings.machine, {})
    except ValueError as error:
        parser.error(str(error))

    for name, systems in rounds:
        results.workloads[name] = WORKLOADS[name].describe()
        for row in measure([WORKLOADS[name]], systems, ["train"], settings, results.rows):
            results.put(row)
            results.write(path)
            print(progress(row), file=sys.stderr, flush=True)

    text = report.markdown(results)
    path.with_suffix(".md").write_text(text)
    print(f"{text}\nWrote {path} and .md")
    return 0 if complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
