"""What `snn inspect` says of a run folder: its kind, provenance, results and files. It reads only data."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from snn.errors import SnnError
from snn.execution.result import run_facts
from snn.storage import PROVENANCE_FILE, file_digest, protocol_facts, read_checkpoint, read_json
from snn.storage.arrays import array_shapes
from snn.storage.folder import RECORD, recorded_digests

_KINDS = {
    "outputs.npz": "a simulation",
    "latents.npz": "the rates and latents of a recording",
    "member-0/last.ckpt": "a fit of rate models",
    "last.ckpt": "a training run",
    "best.ckpt": "a training run",
    "train.npz": "converted data",
    "validation.npz": "converted data",
    "test.npz": "converted data",
    "data.h5": "prepared NLB data",
    "metrics.json": "a folder of results",
    RECORD: "a folder of results",
}
"""The first of these files that a folder holds, or should hold, says what it is."""
_REPORTS = ("run.json", "metrics.json", "validation.json", "test.json", PROVENANCE_FILE)
"""JSON files that are read even where no record lists them, as in the folders of release 0.1."""
_BOOKKEEPING = ("format", "out_dir", "files", "members", "refit", "provenance", "versions", "simulation")
_MOST_LISTED = 8


class Inspection(NamedTuple):
    report: str
    damaged: list[str]
    """The files that are missing, or that differ from their recorded digests."""


def is_run_folder(path: Path) -> bool:
    return not (path / "manifest.json").exists() and any((path / name).exists() for name in _KINDS)


def inspect_run(folder: Path) -> Inspection:
    """Describe a folder that any command wrote, and check each file that has a recorded digest."""
    digests = recorded_digests(folder)
    listed = [name for name in digests if name.endswith(".json") and Path(name).name == name]
    names = [name for name in dict.fromkeys([*_REPORTS, *listed]) if (folder / name).is_file()]
    reports = {name: read_json(folder / name) for name in names}
    try:
        for report in reports.values():  # Release 0.1 kept digests only in these entries.
            digests = {**_listed_digests(report), **digests}
        kind = next(kind for name, kind in _KINDS.items() if name in digests or (folder / name).exists())
        lines = [f"{folder}: {kind}", *_provenance_lines(_provenance(folder, reports))]
        for name, report in reports.items():
            if results := list(_result_lines(report)):
                lines += ["", name, *results]
    except (LookupError, TypeError, AttributeError) as error:
        raise SnnError(f"the records in {folder} are altered or incomplete ({type(error).__name__}: {error})") from None
    present = (file.name for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    states = {name: _state(folder, name, digests.get(name)) for name in sorted({*digests, *present})}
    lines += ["", "files", *(_file_line(folder, name, state) for name, state in states.items())]
    damaged = [_printable(name) for name, state in states.items() if state in ("MISSING", "ALTERED")]
    return Inspection("\n".join(map(_printable, lines)), damaged)


def _listed_digests(report: Mapping[str, Any]) -> dict[str, str]:
    tables = (report.get(key) for key in ("files", "members", "refit"))
    entries = (entry for table in tables if isinstance(table, dict) for entry in table.items())
    return {name: digest for name, digest in entries if str(digest).startswith("sha256:")}


def _provenance(folder: Path, reports: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded provenance. For an older or unfinished run, it is the part that its other records give."""
    for report in reports.values():
        if "provenance" in report:
            return report["provenance"]
    for report in reports.values():
        if "simulation" in report:
            return run_facts(report) | {"versions": report.get("versions")}
        if report.get("execution_protocol"):
            return protocol_facts(report["execution_protocol"])
    for checkpoint in (folder / "last.ckpt", folder / "best.ckpt"):
        if checkpoint.is_file():
            return protocol_facts(read_checkpoint(checkpoint)["snnfuse"]["protocol"] or {})
    return {}


def _provenance_lines(record: Mapping[str, Any]) -> Iterator[str]:
    for key in ("date", "command", "versions"):
        yield _row(key, record.get(key) or "not recorded")
    none = "none" if "date" in record else "not recorded"
    yield _row("seeds", record.get("seeds") or none)
    yield _row("step", f"{_text(record['dt_ms'])} ms" if record.get("dt_ms") else none)
    for role, source in record.get("data", {}).items():
        file = source.get("file") or Path(source.get("path", "")).name
        yield _row("data", " ".join(filter(None, [f"{role}:", file, source["digest"]])))


def _result_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """The plain values of a JSON file, and its tables of plain values. Long lists and deep records are left out."""
    if protocol := report.get("execution_protocol"):
        dataset = protocol.get("dataset", {})
        if dataset.get("identity"):
            yield _row("dataset", {key: dataset.get(key) for key in ("identity", "split")})
        if "duration_ms" in protocol.get("timing", {}):  # Training from a data loader records none.
            yield _row("samples", f"{dataset['sample_cap']} x {_text(protocol['timing']['duration_ms'])} ms")
    if request := report.get("simulation"):
        yield _row("graph_digest", request["bundle"]["graph_digest"])
        yield from (_row("intervention", change) for change in request["interventions"])
    for key, value in report.items():
        is_flat = not isinstance(value, dict) or not any(isinstance(x, dict) for x in value.values())
        if key == "warnings":
            yield from (_row("warning", text) for text in value)
        elif key not in _BOOKKEEPING and is_flat and not isinstance(value, list) and value not in (None, {}):
            yield _row(key, value)


def _state(folder: Path, name: str, digest: str | None) -> str:
    """Whether a file still has its recorded digest. A name that leads out of the folder is not followed."""
    if digest is None:
        return "no digest recorded"
    if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
        return "MISSING"
    return "digest matches" if file_digest(folder / name) == digest else "ALTERED"


def _file_line(folder: Path, name: str, state: str) -> str:
    if state == "MISSING":
        return _row(name, state)
    text = f"{(folder / name).stat().st_size:,} bytes, {state}"
    if name.endswith(".npz") and state != "ALTERED":
        try:
            arrays = [f"{key} {shape}" for key, shape in array_shapes(folder / name).items() if shape]
        except SnnError:
            return _row(name, f"{text}, not a readable NPZ file")
        if arrays:
            text += ": " + ", ".join(arrays[:_MOST_LISTED]) + (", ..." if arrays[_MOST_LISTED:] else "")
    return _row(name, text)


def _row(label: str, value: Any) -> str:
    return f"  {label:<17} {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{key} ({_text(x)})" if isinstance(x, dict) else f"{key} {_text(x)}" for key, x in value.items()
        )
    if isinstance(value, list) and value[_MOST_LISTED:]:
        return f"[{len(value):,} values]"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _printable(line: str) -> str:
    """Escape control characters, so that a stored name can neither start a new line nor command the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
