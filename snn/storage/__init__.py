"""Files in and out: atomic writes, and reads that never run code and name any damage."""

from snn.storage.arrays import array_names, read_array, read_arrays, write_arrays
from snn.storage.checkpoint import CHECKPOINT_FORMAT, read_checkpoint
from snn.storage.files import (
    atomic_write,
    check_format,
    file_digest,
    output_file,
    read_json,
    write_json,
)
from snn.storage.folder import OutputFolder
from snn.storage.limits import check_size
from snn.storage.run_provenance import PROVENANCE_FILE, protocol_facts, provenance

__all__ = [
    "CHECKPOINT_FORMAT",
    "PROVENANCE_FILE",
    "OutputFolder",
    "array_names",
    "atomic_write",
    "check_format",
    "check_size",
    "file_digest",
    "output_file",
    "protocol_facts",
    "provenance",
    "read_array",
    "read_arrays",
    "read_checkpoint",
    "read_json",
    "write_arrays",
    "write_json",
]
