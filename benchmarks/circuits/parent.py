"""Runs each case in a child process, one at a time, and checks the rows against each other."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.circuits.cases import Case
from benchmarks.circuits.child import ANSWER, CASE
from benchmarks.circuits.simulation import Schedule
from benchmarks.harness import check
from benchmarks.results import Row
from benchmarks.systems import OURS

ROOT = Path(__file__).parents[2]
REHEARSAL = Schedule(settle_ms=10, window_ms=10, windows=2)
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""Gives a peer's allocations the huge pages that ours ask for, which spare the TLB in a large network."""


def _run_child(case: Case, python: str, timeout: float) -> tuple[Row, dict[str, str]]:
    found = shutil.which(python)
    if found is None:
        return replace(case.row, status="skipped", note="its Python environment was not found"), {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CASE).write_bytes(pickle.dumps(case))
        command = [os.path.abspath(found), "-m", "benchmarks.circuits.child", folder]
        environment = {**({} if case.row.system == OURS else HUGE_PAGES), **os.environ}
        # The child leads a process group, so that the program that Brian2 starts can be ended with it.
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, process_group=0) as child:
            try:
                child.wait(timeout)
            except subprocess.TimeoutExpired:
                return replace(case.row, status="failed", note=f"not finished in {timeout:g} s"), {}
            finally:
                if child.returncode is None:
                    os.killpg(child.pid, signal.SIGKILL)
        if not Path(folder, ANSWER).exists():
            killed = child.returncode == -signal.SIGKILL
            reason = "killed, probably for lack of memory" if killed else f"ended with status {child.returncode}"
            return replace(case.row, status="failed", note=reason), {}
        answer = json.loads(Path(folder, ANSWER).read_text())
    return Row(**answer["row"]), answer["versions"]


def measure(
    cases: Sequence[Case], pythons: Mapping[str, str], timeout: float, earlier: Sequence[Row] = ()
) -> Iterator[tuple[Row, dict[str, str]]]:
    """Each row with its system's versions, as soon as it is known. `pythons` has the interpreters other than ours.

    A row is checked against the first of its workload, which may be an `earlier` one that is not measured again.
    """
    planned = {case.row.key for case in cases}
    references = {row.workload: row for row in reversed(earlier) if row.status == "ok" and row.key not in planned}
    for case in cases:
        python = pythons.get(case.row.system, sys.executable)
        if case.row.system == OURS and case.schedule and not case.row.variant:
            _run_child(replace(case, schedule=REHEARSAL), python, timeout)  # fills the kernel cache
        row, versions = _run_child(case, python, timeout)
        if row.status == "ok":
            row = check(row, references.setdefault(row.workload, row), case.model.tolerance)
        yield row, versions
