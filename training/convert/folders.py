"""Datasets with one file a sample, which come as a folder or as a zip file of one."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

from snn.errors import SnnError
from snn.storage import check_size
from snn.storage.files import existing_file


def sample_files(source: Path, suffix: str, growth: int = 1) -> Iterator[tuple[PurePath, bytes]]:
    """The path and bytes of each file that ends in `suffix`, in either case, without the hidden twins that macOS adds.

    The size limit is checked first, for samples that take `growth` times the bytes of their files.
    """

    def is_sample(path: PurePath) -> bool:
        return path.suffix.lower() == suffix and not path.name.startswith(".")

    what = f"the samples of {source}"
    if source.is_dir():
        files = [file for file in source.resolve().rglob("*") if is_sample(file) and not file.is_dir()]
        check_size(what, growth * sum(file.stat().st_size for file in files))
        yield from ((file, file.read_bytes()) for file in files)
        return
    try:
        with zipfile.ZipFile(existing_file(source)) as archive:
            members = [info for info in archive.infolist() if is_sample(PurePosixPath(info.filename))]
            check_size(what, growth * sum(info.file_size for info in members))
            yield from ((PurePosixPath(info.filename), archive.read(info)) for info in members)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise SnnError(f"{source} is truncated, altered or not a zip file ({error})") from None
    except RuntimeError as error:  # It is encrypted, or compressed by a method that Python lacks.
        raise SnnError(f"{source} cannot be unpacked here ({error}); unpack it first") from None
