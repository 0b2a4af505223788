"""Turn what the parts of the GPU check left into the manual's tables, its plot and its JSON files.

Parts that were run at different times may be in different folders. Of two runs of a part, the later folder's counts.

Example: python -m benchmarks.gpu_check.report runs/gpu-check --out runs/gpu-report
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import plot, report
from benchmarks.circuits import report as circuits
from benchmarks.gpu_check.parts import LOG, PARTS, ROOT, outcomes, read_log
from benchmarks.layers import report as layers
from benchmarks.results import Results

_FILES = "cuda.json", "cpu.json"
_NOTHING = "Not measured."


def _rows(folders: Mapping[str, Path], kind: str) -> Results | None:
    """Those of all parts of one kind, together."""
    paths = (folder / file for name, folder in folders.items() if PARTS[name].kind == kind for file in _FILES)
    found = [results for results in map(Results.read, filter(Path.exists, paths)) if results.rows]
    for results in found[1:]:
        if results.machine.title != found[0].machine.title:
            raise ValueError(
                f"rows from {found[0].machine.title} and from {results.machine.title} cannot share a table"
            )
        found[0].workloads.update(results.workloads)
        found[0].rows.extend(results.rows)
    return found[0] if found else None


def _endings(folders: Mapping[str, Path]) -> Iterator[str]:
    """A table of the parts, and a list of the tests that did not pass."""
    lines, failures = [], []
    for name, part in PARTS.items():
        log, ending = read_log(folders[name]) if name in folders else ("", "not run")
        tests = outcomes(log) if part.kind == "tests" else {}
        counts = ", ".join(f"{count} {word}" for word, count in Counter(tests.values()).items())
        lines.append([f"`{name}`", part.about, ending, counts])
        failures += [f"- `{test}`: {word}" for test, word in tests.items() if word in ("failed", "error")]
    yield report.table(["Part", "What", "Ending", "Tests"], lines)
    yield "\n".join(failures)


def _training(results: Results) -> str:
    return "\n\n".join(
        filter(None, [results.machine.title, report.summary(results, ["train"]), report.absent(results)])
    )


def write_report(folders: Mapping[str, Path], out: Path) -> str:
    """Writes report.md, whose text it returns, with the files that belong in docs/benchmark."""
    out.mkdir(parents=True, exist_ok=True)
    sections = ["# GPU check", *_endings(folders)]
    for kind, markdown in {"training": _training, "circuits": circuits.markdown, "layers": layers.markdown}.items():
        results = _rows(folders, kind)
        sections += [f"# {kind.capitalize()}", markdown(results).strip() if results else _NOTHING]
        if results:
            results.write(out / f"{results.machine.device}-{kind}.json")
        if results and kind == "training":
            plot.draw([Results.read(ROOT / "docs/benchmark/cpu.json"), results], out / "training.png")
    for name, part in PARTS.items():
        if part.kind == "text":
            sections += [f"# {part.about}", f"```\n{read_log(folders[name])[0]}\n```" if name in folders else _NOTHING]
    text = "\n\n".join(filter(None, sections)) + "\n"
    (out / "report.md").write_text(text)
    return text


def main(argv: list[str] | None = None) -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check.report", description=__doc__, formatter_class=style
    )
    add = parser.add_argument
    add("folders", nargs="*", type=Path, default=[Path("runs/gpu-check")], help="default: runs/gpu-check")
    add("--out", type=Path, default=Path("runs/gpu-report"), help="default: runs/gpu-report")
    flags = parser.parse_args(argv)
    folders = {name: top / name for name in PARTS for top in flags.folders if (top / name / LOG).exists()}
    if not folders:
        parser.error(f"no part has left results in {', '.join(map(str, flags.folders))}")
    try:
        print(f"{write_report(folders, flags.out)}\nWrote {flags.out}")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
