"""Takes one measurement, in a fresh process and perhaps in another environment.

Its argument is a folder in which the parent has put the case, and in which it leaves the row and its versions.
"""

import json
import pickle
import sys
import traceback
from dataclasses import asdict, replace
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

from benchmarks.circuits.cases import Case
from benchmarks.circuits.simulation import Stopwatch
from benchmarks.circuits.systems import SYSTEMS
from benchmarks.harness import failed, norm, with_times
from benchmarks.results import Row
from benchmarks.runner import status_bytes
from benchmarks.worker import configure

CASE, ANSWER = "case.pickle", "answer.json"
TRAINING_SECONDS = 5.0


def _simulate(module: ModuleType, case: Case) -> Row:
    """The row's times are for one simulated second, and its "loss" is the mean rate in Hz."""
    schedule, sizes = case.schedule, case.model.sizes
    result = module.simulate(case.model, schedule, case.threads, case.device)
    spikes_a_second = (result.counts * 1000 / schedule.timed_ms).tolist()
    return replace(
        with_times(case.row, [seconds * 1000 / schedule.window_ms for seconds in result.window_s]),
        note=f"{schedule.describe()}; {result.note}",
        first_call_s=result.build_s,
        peak_mb=result.peak_bytes / 1e6,
        loss=sum(spikes_a_second) / sum(sizes.values()),
        rates_hz={name: spikes / sizes[name] for name, spikes in zip(sizes, spikes_a_second, strict=True)},
    )


def _train(module: ModuleType, case: Case) -> Row:
    watch = Stopwatch()
    runner = module.trainer(case.model, case.device, case.row.system)
    loss, gradients = runner.call()
    first_call_s = watch.read()
    return replace(
        with_times(case.row, runner.times(TRAINING_SECONDS)),
        note=runner.note,
        first_call_s=first_call_s,
        peak_mb=status_bytes("VmHWM") / 1e6,
        loss=float(loss),
        gradient_norms={name: norm(gradient) for name, gradient in gradients.items()},
        rates_hz=runner.rates_hz(),
    )


def _answer(case: Case) -> tuple[Row, dict[str, str]]:
    system = SYSTEMS[case.row.system]
    try:
        versions = {package: metadata.version(package) for package in system.packages}
    except metadata.PackageNotFoundError as error:
        return replace(case.row, status="skipped", note=f"{error.name} is not installed"), {}
    try:
        module = import_module(f"benchmarks.circuits.systems.{system.module}")
        imports_mb = status_bytes("VmRSS") / 1e6
        row = _train(module, case) if case.row.mode == "train" else _simulate(module, case)
    except Exception as error:
        traceback.print_exc()
        return failed(case.row, error), versions
    return replace(row, imports_mb=None if case.row.system == "brian2" else imports_mb), versions


def main(folder: Path) -> None:
    case = pickle.loads((folder / CASE).read_bytes())
    configure(case.device, case.threads, {})
    row, versions = _answer(case)
    (folder / ANSWER).write_text(json.dumps({"row": asdict(row), "versions": versions}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
