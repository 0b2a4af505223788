"""Atomic writes, claims on single files, digests and JSON."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snn.errors import SnnError
from snn.storage import scratch

PathLike = str | os.PathLike[str]


def existing_file(path: PathLike) -> Path:
    file = Path(path)
    if not file.is_file():
        raise SnnError(f"{file}: expected a file, found {'a folder' if file.is_dir() else 'nothing'}")
    return file


def check_not_a_source(path: Path, sources: Iterable[PathLike | None]) -> None:
    """Refuse to write over one of a command's inputs, by whatever link or spelling it was named."""
    if path.exists() and any(source and Path(source).exists() and path.samefile(source) for source in sources):
        raise SnnError(f"{path} is one of the inputs, which are never replaced; write elsewhere")


def _scratch_for(target: Path) -> Path:
    return target.parent / f".{target.name}{scratch.SUFFIX}"


@contextmanager
def output_file(path: PathLike, *, overwrite: bool = False, sources: Iterable[PathLike | None] = ()) -> Iterator[Path]:
    """Claim the single file that a command will write with `atomic_write`, so that a second run is refused."""
    file = Path(path)
    if file.is_dir():
        raise SnnError(f"{file} is a folder; give the name of a file")
    check_not_a_source(file, sources)
    with scratch.locked(_scratch_for(file.resolve()), file):
        if file.exists() and not overwrite:
            raise SnnError(f"{file} exists; choose another file, or pass --overwrite")
        yield file


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a path that does not exist yet. The file or folder made there replaces `path` if the block succeeds.

    A folder replaces a folder whole, so the caller decides first whether the old one may go. Writers of the same path
    take turns, and each clears what a killed one left.
    """
    target = Path(path).resolve()
    work = _scratch_for(target)
    draft, retired = work / "new" / (Path(path).name or target.name), work / "old"

    def tidy() -> None:
        if retired.exists() and not target.exists():  # The old folder has left, and the new one did not arrive.
            retired.rename(target)
        scratch.clear(work)

    with scratch.naming_full_disk(path), scratch.locked(work, path, wait=True):
        tidy()
        try:
            draft.parent.mkdir()
            yield draft
            if target.exists() and draft.is_dir() != target.is_dir():
                raise SnnError(f"cannot write {path}: a {'folder' if target.is_dir() else 'file'} has that name")
            scratch.flush(draft)
            if draft.is_dir() and target.is_dir():
                target.rename(retired)
            draft.replace(target)
        finally:
            tidy()


def file_digest(path: PathLike) -> str:
    """The SHA-256 of a file's bytes, as `sha256:<hex>`."""
    with existing_file(path).open("rb") as stream:
        return "sha256:" + hashlib.file_digest(stream, "sha256").hexdigest()


def read_json(path: PathLike) -> Any:
    data = existing_file(path).read_bytes()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SnnError(f"{path} is truncated or altered: it is not valid JSON ({error})") from None


def write_json(path: PathLike, data: Any) -> None:
    """Write strict JSON atomically: NaN and infinities are refused."""
    text = json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False)
    with atomic_write(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse a stored thing whose format version is missing, or newer than this release reads."""
    if not isinstance(found, int) or found < 1:
        raise SnnError(f"{what}: expected a format version from 1 to {supported}, found {found!r}")
    if found > supported:
        raise SnnError(f"{what} has format {found}, and this release reads up to {supported}; upgrade snnfuse")
