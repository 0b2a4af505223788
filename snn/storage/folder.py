"""A command's output folder: one run at a time, whole sets of files, and no harm to anybody else's files."""

import glob
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from snn.errors import SnnError
from snn.storage import scratch
from snn.storage.files import PathLike, check_format, check_not_a_source, file_digest, read_json, write_json

RECORD = ".snnfuse.json"
"""The file that holds the digest of each file that was put in the folder."""

RECORD_FORMAT = 1


class OutputFolder:
    """A claim on the folder that a command writes. Entering it takes the lock and checks the request.

    A command that writes its results at the end::

        with OutputFolder(out_dir, ["outputs.npz", "metrics.json"], overwrite=overwrite, sources=[data]) as folder:
            outputs, metrics = compute(data)
            with folder.writing() as draft:
                write_arrays(draft / "outputs.npz", outputs)
                write_json(draft / "metrics.json", metrics)

    A training run, which may continue an earlier one, and whose logger writes to a subfolder by itself::

        names = ["metrics.json", "metrics.csv", "best.ckpt", "last.ckpt"]
        with OutputFolder(out_dir, names, overwrite=overwrite, resume=resuming, ignore=["tensorboard"]) as folder:
            for epoch in epochs:
                with folder.writing(remove=["metrics.json"]) as draft:
                    save(draft / "last.ckpt")

    An earlier run's results stay until the first set of files is complete, and then they all go. Entering also
    finishes or clears what a killed run left, so enter before reading a file to resume from. A thread may claim a
    folder that it already holds, as when one command runs another. A claim can be pickled, so that a child process
    writes while its parent holds the lock.

    Args:
        path: The folder. It is made if necessary, and removed again if nothing is written.
        names: Every file that the command may write, relative to the folder, with "/" between parts. Files arrive in
            this order and leave in the opposite one, so put last the file that readers cannot do without.
            A name may be a glob pattern, for files whose names are not known at the start.
        overwrite: Allow a folder that is not empty, and replace the earlier results in it.
        resume: Allow a folder that is not empty, and keep the earlier results as this run's own.
        sources: The files that the command reads. None of them is ever replaced or removed.
        ignore: Subfolders that do not count when deciding whether the folder is empty.
        recognise: Says whether a file that the record does not list is one of this command's results all the same.
            Folders from release 0.1 have no record. It is not asked in a folder that was empty before its record.
    """

    def __init__(
        self,
        path: PathLike,
        names: Sequence[str],
        *,
        overwrite: bool = False,
        resume: bool = False,
        sources: Iterable[PathLike | None] = (),
        ignore: Sequence[str] = (),
        recognise: Callable[[Path], bool] | None = None,
    ) -> None:
        self.path, self._root = Path(path), Path(path).resolve()
        self._names, self._ignore, self._recognise = tuple(names), tuple(ignore), recognise
        self._sources = [Path(source).resolve() for source in sources if source is not None]
        self._may_be_used = overwrite or resume
        self._replaces_earlier = not resume
        self._scratch = self._root / scratch.SUFFIX
        self._plan = self._scratch / "plan.json"
        self._release = ExitStack()
        self._digests: dict[tuple[int, ...], str] = {}

    def __enter__(self) -> Self:
        if self._root.is_file():
            raise SnnError(f"{self.path}: expected an output folder, found a file")
        with ExitStack() as stack:
            if stack.enter_context(scratch.locked(self._scratch, self.path)):
                self._carry_out_plan()
                self._clear_leftovers()
            if not self._may_be_used and _holds_files(self._root, self._ignore):
                raise SnnError(f"{self.path} is not empty; choose another folder, or pass --overwrite")
            record = self._record()
            self._check_replaceable(self._earlier_results(record), record)
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._release.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not hold the lock."""
        return vars(self) | {"_release": ExitStack()}

    @contextmanager
    def writing(self, remove: Iterable[str] = ()) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, the files in it are put in place together.

        The files named in `remove` go first. If the block fails, nothing changes.
        """
        with scratch.naming_full_disk(self.path):
            self._carry_out_plan()
            draft = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                yield draft
                self._write_plan(draft, list(remove))
            finally:
                # Once the plan exists the set is complete, and not even Ctrl-C is a reason to abandon it.
                self._carry_out_plan()
                shutil.rmtree(draft)

    def _write_plan(self, draft: Path, remove: list[str]) -> None:
        """Check the set in `draft`, and write down the steps that put it in place."""
        drafted = (file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
        new = sorted((name for name in drafted if not _is_bookkeeping(Path(name).name)), key=self._position)
        record = self._record()
        if self._replaces_earlier:
            remove = [*remove, *self._earlier_results(record)]
        remove = sorted(set(remove), key=self._position, reverse=True)
        old = self._check_replaceable([*remove, *new], record)
        kept = {name: digest for name, digest in record.items() if name not in remove}
        files = kept | {name: self._digest(draft / name) for name in new}
        write_json(draft / RECORD, {"format": RECORD_FORMAT, "files": files, "began_empty": self._began_empty()})
        scratch.flush(draft)
        if self._replaces_earlier and len(old) == 1 and list(old) == new:
            remove = []  # One rename replaces a lone file, with no moment at which it is missing.
        write_json(self._plan, {"draft": draft.name, "old": old, "remove": remove, "place": [RECORD, *new]})
        self._replaces_earlier = False

    def _carry_out_plan(self) -> None:
        """Take the steps of the plan that remain, if there is one. After a kill, it is safe to do this again.

        Old files leave before the first new one arrives, so files of two runs are never in the folder together.
        """
        if not self._plan.exists():
            return
        plan = read_json(self._plan)
        if not isinstance(plan, dict) or plan.keys() != {"draft", "old", "remove", "place"}:
            raise SnnError(f"{self._plan} is altered; delete the folder that holds it")
        draft = self._inside(f"{scratch.SUFFIX}/{plan['draft']}")
        place = [name for name in plan["place"] if (draft / name).exists()]
        remove = [name for name in plan["remove"] if name in place or name not in plan["place"]]
        self._check_replaceable({*remove, *place} - {RECORD}, plan["old"])
        for name in remove:
            self._inside(name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self._root / parent).rmdir()
        for name in place:
            self._inside(name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self._root / name)
        self._plan.unlink()

    def _clear_leftovers(self) -> None:
        """Delete the drafts of killed runs. A draft of a single file that is still being written is locked."""
        scratch.clear(self._scratch)
        for leftover in self._root.glob(f".*{scratch.SUFFIX}"):
            with suppress(scratch.InUseError), scratch.locked(leftover, leftover) as abandoned:
                if abandoned:
                    scratch.clear(leftover)
        for leftover in self._root.glob(".partial-????????/new"):  # Release 0.1 kept its drafts there.
            shutil.rmtree(leftover)
            with suppress(OSError):
                leftover.parent.rmdir()

    def _record(self) -> dict[str, str]:
        return recorded_digests(self._root)

    def _began_empty(self) -> bool:
        """Whether the folder held no file before its first record. If so, any file that is not listed is a user's."""
        stored = _read_record(self._root)
        return stored.get("began_empty", False) if stored else not _holds_files(self._root, self._ignore)

    def _earlier_results(self, record: dict[str, str]) -> list[str]:
        """The names that this run takes over: each plain name, and the files of ours that match a pattern."""
        found = []
        for pattern in self._names:
            if glob.escape(pattern) == pattern:
                found.append(pattern)
            else:
                matches = (file for file in self._root.glob(pattern) if not _is_bookkeeping(file.name))
                names = (file.relative_to(self._root).as_posix() for file in matches)
                found += [name for name in names if self._digest_if_ours(name, record)]
        return found

    def _check_replaceable(self, names: Iterable[str], record: dict[str, str]) -> dict[str, str]:
        """Refuse unless each name is free or holds a file of ours. Returns the digests of those files."""
        digests = {}
        for name in dict.fromkeys(names):
            check_not_a_source(self._root / name, self._sources)
            if self._inside(name).exists():
                if not (digest := self._digest_if_ours(name, record)):
                    reason = "has changed since snnfuse wrote it" if name in record else "is not a result of snnfuse"
                    raise SnnError(f"{self.path / name} {reason}, so it is kept; move it, or choose another folder")
                digests[name] = digest
        return digests

    def _digest_if_ours(self, name: str, record: dict[str, str]) -> str | None:
        file = self._root / name
        if not file.is_file() or file.resolve() != file:
            return None
        if name in record:
            return record[name] if self._digest(file) == record[name] else None
        with suppress(SnnError):  # A file that cannot be read as a result is not one.
            if self._recognise is not None and not self._began_empty() and self._recognise(file):
                return file_digest(file)
        return None

    def _digest(self, file: Path) -> str:
        """A file's digest. It is read again only if it has changed, since training replaces its files every epoch."""
        status = file.stat()
        identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns  # A rename keeps all four.
        if identity not in self._digests:
            self._digests[identity] = file_digest(file)
        return self._digests[identity]

    def _inside(self, name: str) -> Path:
        """The path of `name`, unless a link or a file is in its way, or it leads out of the folder."""
        file = self._root / name
        if file.resolve() != file or self._root not in file.parents or any(map(Path.is_file, file.parents)):
            raise SnnError(f"a link or a file is in the way of {self.path / name}; move it, or choose another folder")
        return file

    def _position(self, name: str) -> tuple[int, str]:
        for position, pattern in enumerate(self._names):
            if fnmatchcase(name, pattern):
                return position, name
        raise LookupError(f"{name} is not among the names that {self.path} was claimed for: {self._names}")


def recorded_digests(folder: Path) -> dict[str, str]:
    """The digest of each file that was put in a folder, by name. It is empty for a folder without a record."""
    return _read_record(folder).get("files", {})


def _read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        return {}
    stored = read_json(folder / RECORD)
    if not isinstance(stored, dict) or not isinstance(stored.get("files"), dict):
        raise SnnError(f"{folder / RECORD} is altered: it does not list the folder's files")
    check_format(folder / RECORD, stored.get("format"), RECORD_FORMAT)
    return stored


def _is_bookkeeping(name: str) -> bool:
    return name == RECORD or name.endswith(scratch.SUFFIX)


def _holds_files(folder: Path, ignore: Sequence[str] = ()) -> bool:
    entries = (entry for entry in folder.iterdir() if entry.name not in ignore and not _is_bookkeeping(entry.name))
    return any(entry.is_symlink() or not entry.is_dir() or _holds_files(entry) for entry in entries)
