"""Training checkpoints, read as data only."""

import pickle
import zipfile
import zlib
from typing import Any

from snn.errors import SnnError
from snn.storage.files import PathLike, check_format, existing_file
from snn.storage.limits import check_size

CHECKPOINT_FORMAT = 1


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Lightning's checkpoint dictionary, on the CPU. Its "snnfuse" entry holds the bundle, protocol and weights."""
    import torch

    file = existing_file(path)
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(f"checkpoint {path}", sum(info.file_size for info in archive.infolist()))
            if damaged := archive.testzip():  # torch.load does not verify checksums
                raise zipfile.BadZipFile(f"bad checksum for {damaged}")
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise SnnError(f"checkpoint {path} holds pickled Python objects, which are never loaded") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise SnnError(f"{path} is truncated, altered or not a checkpoint ({error})") from None
    ours = checkpoint.get("snnfuse") if isinstance(checkpoint, dict) else None
    if not isinstance(ours, dict):
        raise SnnError(f"{path} is not an snnfuse checkpoint: it has no 'snnfuse' entry")
    check_format(f"checkpoint {path}", ours.get("format"), CHECKPOINT_FORMAT)
    if missing := [key for key in ("bundle", "protocol", "weights") if key not in ours]:
        raise SnnError(f"checkpoint {path} is incomplete: it lacks {missing}")
    if "current_model_state" in checkpoint and "averaged" not in ours:
        _take_the_average(checkpoint)
    return checkpoint


def _take_the_average(checkpoint: dict[str, Any]) -> None:
    """Migrate an early checkpoint of a run with weight averaging, whose "weights" are the optimiser's own.

    The average, which is what validation scored, is in Lightning's "state_dict", under the keys of that release.
    """
    weights, prefix = checkpoint["snnfuse"]["weights"], "model.forward_net." if "nlb" in checkpoint else "model."
    for name in weights:
        key = name.replace("%", "%25").replace(":", "%3A").replace(".", ":")
        weights[name] = checkpoint["state_dict"].get(prefix + (key if ":" in key else f"{key}%"), weights[name])
    checkpoint["snnfuse"]["averaged"] = True
