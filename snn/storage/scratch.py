"""The hidden, locked folder in which a file is written before it is put in place."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from snn.errors import SnnError

SUFFIX = ".snnfuse-partial"
"""How the name of every scratch folder ends."""

_LOCK = "lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ATTEMPTS = 100
_held: set[tuple[int, int, Path]] = set()
"""The process, thread and scratch folder of each lock that is held."""


class InUseError(SnnError):
    """Another process or thread is writing the same file or folder."""


@contextmanager
def locked(scratch: Path, what: object, *, wait: bool = False) -> Iterator[bool]:
    """Make the folder `scratch` and lock it. `what` is the output that it serves, for messages.

    The operating system frees the lock if the process is killed. A thread may lock the same folder again, and the
    value is true only for its outermost block. At the end, the folders that were made are removed if they are empty.
    """
    key = os.getpid(), threading.get_ident(), scratch
    if key in _held:
        yield False
        return
    if blocker := next(filter(Path.is_file, scratch.parents), None):
        raise SnnError(f"cannot write {what}: {blocker} is a file, not a folder")
    made = [scratch, *(parent for parent in scratch.parents if not parent.exists())]
    try:
        lock = _acquire(scratch, what, wait)
        _held.add(key)
        try:
            yield True
        finally:
            _held.discard(key)
            with suppress(OSError):  # Windows cannot delete an open file; there, releasing the lock deletes it.
                (scratch / _LOCK).unlink()
            lock.release()
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


def _acquire(scratch: Path, what: object, wait: bool) -> FileLock:
    lock, attempts = FileLock(scratch / _LOCK), 0
    while True:
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=-1 if wait else 0)
            return lock
        except Timeout:
            raise InUseError(f"another run is writing {what}; wait for it to end, or write elsewhere") from None
        except OSError as error:
            # A holder that is just leaving removes the folder, so these two errors are worth another attempt.
            attempts += 1
            if not isinstance(error, FileNotFoundError | FileExistsError) or attempts == _ATTEMPTS:
                raise SnnError(f"cannot write {what}: {error.strerror or error}") from error


def clear(scratch: Path) -> None:
    """Delete everything in a locked scratch folder but the lock."""
    for entry in scratch.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()


def flush(draft: Path) -> None:
    """Force a file, or the files in a folder, onto the disk, so that a power cut cannot leave them empty."""
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


@contextmanager
def naming_full_disk(what: object) -> Iterator[None]:
    """Report a full disk, a quota or a file size limit as such, even where a library raised its own error after it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
                reason = os.strerror(cause.errno)
                raise SnnError(f"cannot write {what}: {reason}; free some space, or write elsewhere") from error
            cause = cause.__context__
        raise
