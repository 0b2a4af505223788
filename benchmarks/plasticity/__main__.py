"""Time two plastic networks beside Brian2 standalone, and a user's rule beside the built-in one. Prints Markdown.

Example: python -m benchmarks.plasticity --out runs/plasticity
"""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import torch

from benchmarks.plasticity import ours
from benchmarks.plasticity.ours import Timed
from benchmarks.results import Machine
from benchmarks.worker import cores


class Table:
    """Prints each row as soon as it is measured, so that a run that is cut short still leaves its first results."""

    def __init__(self, title: str) -> None:
        self.lines: list[str] = []
        self.rows: list[dict] = []
        self.say(f"{title}\n")
        self.say(
            "| Network | System | Simulated (s) | Wall time (s) | Wall time for each second (s) | Mean rate (Hz) |"
        )
        self.say("|---|---|---|---|---|---|")

    def say(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)

    def add(self, network: str, system: str, simulated_s: float, timed: Timed) -> float:
        self.rows.append({"network": network, "system": system, "simulated_s": simulated_s, **timed._asdict()})
        times = f"{timed.seconds:.3f} | {timed.seconds / simulated_s:.4f}"
        self.say(f"| {network} | {system} | {simulated_s:g} | {times} | {timed.rate_hz:.1f} |")
        return timed.seconds


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.plasticity", description=__doc__, formatter_class=style)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu; with cuda, only snnfuse runs")
    add("--threads", type=int, default=min(2, cores()), help="CPU threads (default: 2); Brian2 also runs on one")
    add("--vogels-s", type=int, default=9, help="plastic seconds of Vogels's network (default: 9)")
    add("--song-s", type=int, help="seconds of Song's network (default: 100, or 10 with cuda)")
    add("--out", type=Path, help="a folder for DEVICE-plasticity.json and .md")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    flags = parser.parse_args(argv)
    device, threads, vogels_s = flags.device, flags.threads, flags.vogels_s
    song_s = (100 if device == "cpu" else 10) if flags.song_s is None else flags.song_s
    if not 1 <= threads <= cores() or min(vogels_s, song_s) < 1:
        parser.error(f"--threads must be from 1 to the {cores()} cores at hand, and each duration at least 1")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for `snn sim`
    machine = Machine.here(device, threads, jobs=1, packages=("torch", "triton", "numba", "brian2"))
    table = Table(f"Plastic networks on {machine.title}. Times leave out compiling and, but for `snn sim`, starting.")

    network = ours.Vogels(vogels_s, device, repeats=2)
    vogels = table.add("Vogels", "`Model`", vogels_s, network.through_model())
    table.add("Vogels", "`simulate`", vogels_s, network.through_simulate())
    rules = ours.built_in_and_copy(0.25, device, repeats=7)
    built_in = table.add("Vogels, with STDP", "`snn.STDP`", 0.25, rules[0])
    copy = table.add("Vogels, with STDP", "A user's copy", 0.25, rules[1])
    song = table.add("Song", "`simulate`", song_s, ours.song_through_simulate(song_s, device, repeats=2))
    table.add("Vogels", "`snn sim`, the whole process", vogels_s, network.through_command())
    findings = [f"A user's copy of STDP takes {copy / built_in:.2f} times the built-in's time, for the same weights."]

    if device == "cpu":
        from benchmarks.plasticity import brian2_standalone as brian2

        times = []
        for count in sorted({1, threads}):
            found, system = brian2.vogels(vogels_s, count), f"Brian2, {count} thread{'s' * (count > 1)}"
            times.append(table.add("Vogels", system, vogels_s, Timed(sum(found.plastic_s), mean(found.rates_hz[1:]))))
        cell = brian2.song(song_s)
        peer = table.add("Song", "Brian2, 1 thread", song_s, Timed(cell.wall_s, mean(cell.rates_hz)))
        findings.append(f"Vogels's network runs {min(times) / vogels:.1f} times as fast as in Brian2 at its best.")
        findings.append(f"Song's network runs {peer / song:.1f} times as fast as in Brian2.")
    table.say("\n" + "\n".join(f"- {finding}" for finding in findings))

    if flags.out:
        flags.out.mkdir(parents=True, exist_ok=True)
        path = flags.out / f"{device}-plasticity.json"
        path.write_text(json.dumps({"machine": asdict(machine), "rows": table.rows}, indent=1) + "\n")
        path.with_suffix(".md").write_text("\n".join(table.lines) + "\n")


if __name__ == "__main__":
    main()
