"""Reads a file that may be gzipped or zipped."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, cast

from snn.errors import SnnError
from snn.storage.files import PathLike, existing_file
from snn.storage.limits import check_size

COMPRESSED_SUFFIXES = (".gz", ".zip")


@contextmanager
def open_unpacked(path: PathLike) -> Iterator[IO[bytes]]:
    """The bytes of a plain file, of a `.gz` file, or of the only file in a `.zip` archive.

    Read the stream from start to end. In a compressed file, every backward seek decompresses from the start again.
    """
    file = existing_file(path)
    try:
        with _open(file) as stream:
            yield stream
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise SnnError(f"{file} is truncated, altered or not a {file.suffix} file ({error})") from None


def _open(file: Path) -> IO[bytes]:
    if file.suffix.lower() == ".gz":
        return cast(IO[bytes], gzip.open(file))
    if file.suffix.lower() != ".zip":
        return file.open("rb")
    with zipfile.ZipFile(file) as archive:
        # macOS adds a hidden twin of each file to the archives that it makes.
        members = [m for m in archive.infolist() if not m.is_dir() and PurePosixPath(m.filename).match("[!.]*")]
        if len(members) != 1:
            raise SnnError(f"{file}: expected one file in the archive, found {len(members)}; unpack it first")
        check_size(f"{file}, unpacked,", members[0].file_size)
        try:
            return archive.open(members[0])  # An open member stays readable after its archive is closed.
        except RuntimeError as error:  # It is encrypted, or compressed by a method that Python lacks.
            raise SnnError(f"{file} cannot be unpacked here ({error}); unpack it first") from None
