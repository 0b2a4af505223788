"""A run's provenance: when it was written, by which command and versions, and from which seeds, step and data.

A run folder keeps it under the key "provenance" of its main JSON file, or of provenance.json if it has no other. It is
for people to read. No digest of a network or of data covers it, and neither replay nor resume compares it.
"""

import hashlib
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from snn import __version__
from snn.invocation import COMMAND_LINE
from snn.storage.files import PathLike, file_digest

PROVENANCE_FILE = "provenance.json"

_LIBRARIES = ("torch", "numpy", "numba", "triton", "lightning")
_SECRET_NAME = re.compile(r"(api|access|private|auth)[-_.]?key|token|secret|passw|credential|authoriz", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")
_HIDDEN = "HIDDEN"

Data = PathLike | np.ndarray | Mapping[str, Any]


def provenance(
    *, seeds: Mapping[str, Any] | None = None, dt_ms: float | None = None, data: Mapping[str, Data] | None = None
) -> dict[str, Any]:
    """The provenance of a run that is being written now, as JSON data.

    It holds no environment variable, user name or host name. Of a user's own program it holds only the file's name,
    since its arguments could be anything.

    Args:
        seeds: Each seed, by what it draws.
        dt_ms: The time step, or the width of a bin.
        data: What the run read, by its role, such as "train". Each is a file, an array, or a mapping that already has
            the "digest" and perhaps the "path" of one, as the sources in an execution protocol do.
    """
    loaded = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if sys.modules.get(name)}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": _command(),
        "versions": {"snnfuse": __version__, "python": platform.python_version(), **loaded},
        "seeds": dict(seeds or {}),
        "dt_ms": dt_ms,
        "data": {role: _identity(source) for role, source in (data or {}).items()},
    }


def protocol_facts(protocol: Mapping[str, Any]) -> dict[str, Any]:
    """The seeds, step and data files of an execution protocol, as the arguments of `provenance`."""
    snapshot = protocol.get("dataset_binding")
    if snapshot:
        sources = {"snapshot": snapshot["source"]}
    else:
        sources = {f"input {row['input_id']}": row.get("source", {}) for row in protocol.get("inputs", ())}
        sources |= {f"target {row['target_id']}": row.get("source", {}) for row in protocol.get("targets", ())}
    return {
        "seeds": dict(protocol.get("seeds", {})),
        "dt_ms": protocol.get("timing", {}).get("dt_ms"),
        "data": {role: source for role, source in sources.items() if "digest" in source},
    }


def _identity(source: Data) -> dict[str, str]:
    """A digest, and the name of the file if there is one. The folders above the file are left out."""
    if isinstance(source, np.ndarray):
        digest = hashlib.sha256(f"{source.dtype.str}{source.shape}".encode())
        digest.update(np.ascontiguousarray(source).reshape(-1).view(np.uint8).data)
        return {"digest": f"sha256:{digest.hexdigest()}"}
    if not isinstance(source, Mapping):
        source = {"path": source, "digest": file_digest(source)}
    return {**({"file": Path(source["path"]).name} if source.get("path") else {}), "digest": source["digest"]}


def _command() -> str:
    words = COMMAND_LINE.get() or ["python", *(Path(program).name for program in sys.argv[:1] if program)]
    # A file name that is not valid UTF-8 could not be written as JSON.
    return shlex.join(_without_secrets(words)).encode(errors="backslashreplace").decode()


def _without_secrets(words: Sequence[str]) -> list[str]:
    """Hide what could be a credential, such as the API key of a Lightning logger, or a password in a URL."""
    kept, follows_secret_option = [], False
    for word in words:
        name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        is_secret_option = bool(_SECRET_NAME.search(name))
        holds_settings = value.lstrip().startswith(("{", "[")) or ": " in value
        if value and (is_secret_option or follows_secret_option or (holds_settings and _SECRET_NAME.search(value))):
            value = _HIDDEN
        kept.append(name + equals + (_URL_SECRETS.sub(_HIDDEN, value) if "://" in value else value))
        follows_secret_option = is_secret_option and not equals
    return kept
