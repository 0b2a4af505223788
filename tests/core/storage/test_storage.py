import hashlib
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from snn import storage
from snn.errors import SnnError


class Trap:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    target = tmp_path / "a.txt"
    target.write_text("old")
    with pytest.raises(RuntimeError), storage.atomic_write(target) as draft:
        draft.write_text("half")
        raise RuntimeError
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_a_folder_replaces_a_folder_whole(tmp_path):
    for name in ("first", "second"):
        with storage.atomic_write(tmp_path / "out") as draft:
            draft.mkdir()
            (draft / name).touch()
    assert [p.name for p in tmp_path.rglob("*")] == ["out", "second"]


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_reads_what_is_written_under_any_key(tmp_path, compress):
    arrays = {"file": np.arange(3), "allow_pickle": np.eye(2), "é/h.spikes": np.float32(2)}
    storage.write_arrays(tmp_path / "a.npz", arrays, compress=compress)
    np.testing.assert_equal(dict(np.load(tmp_path / "a.npz")), arrays)
    np.testing.assert_equal(storage.read_arrays(tmp_path / "a.npz"), arrays)


def test_a_digest_is_the_sha256_of_the_bytes(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert storage.file_digest(tmp_path / "a") == "sha256:" + hashlib.sha256(b"abc").hexdigest()


def test_no_pickle_is_loaded(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "a.npy", np.array([trap]))
    np.savez(tmp_path / "a.npz", x=np.array([trap]), y=np.arange(2))
    torch.save({"snnfuse": trap}, tmp_path / "a.ckpt")
    for read, name in [(storage.read_array, "npy"), (storage.read_arrays, "npz"), (storage.read_checkpoint, "ckpt")]:
        with pytest.raises(SnnError, match="pickled"):
            read(tmp_path / f"a.{name}")
    assert list(storage.read_arrays(tmp_path / "a.npz", ["y"])) == ["y"]
    assert not trap.path.exists()


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_every_truncation_is_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    save, read = (np.save, storage.read_array) if suffix == "npy" else (np.savez, storage.read_arrays)
    save(path, np.arange(5))
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(SnnError, match=r"a\.np. is truncated"):
            read(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_altered_byte_is_named_or_harmless(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x=np.arange(5))
    data, refused = path.read_bytes(), 0
    for i in range(len(data)):
        path.write_bytes(data[:i] + bytes([data[i] ^ 0x55]) + data[i + 1 :])
        try:
            np.testing.assert_array_equal(storage.read_arrays(path, ["x"])["x"], np.arange(5))
        except SnnError as error:
            assert "a.npz" in str(error)
            refused += 1
    assert refused > len(data) / 2


@pytest.mark.parametrize(("shape", "message"), [((10**6,) * 3, "limit of 8 GiB"), ((10**9,), "truncated or altered")])
def test_a_tiny_file_with_an_enormous_shape_is_refused(tmp_path, shape, message):
    (tmp_path / "a.npy").write_bytes(header(shape))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header(shape))
    with pytest.raises(SnnError, match=message):
        storage.read_array(tmp_path / "a.npy")
    with pytest.raises(SnnError, match=message):
        storage.read_arrays(tmp_path / "a.npz")


def test_the_size_limit_can_be_set_and_covers_a_whole_file(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(700_000, "u1"), y=np.zeros(700_000, "u1"))
    monkeypatch.setenv("SNN_MAX_GIB", "0.001")
    assert storage.read_arrays(tmp_path / "a.npz", ["x"])["x"].size == 700_000
    with pytest.raises(SnnError, match="SNN_MAX_GIB"):
        storage.read_arrays(tmp_path / "a.npz")


def test_missing_files_and_keys_are_named(tmp_path):
    with pytest.raises(SnnError, match=r"a\.npz: expected a file"):
        storage.read_arrays(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x=1)
    with pytest.raises(SnnError, match=r"lacks the arrays \['y'\]; it holds \['x'\]"):
        storage.read_arrays(tmp_path / "a.npz", ["y"])


def test_damaged_json_is_named(tmp_path):
    (tmp_path / "a.json").write_text('{"a": ')
    with pytest.raises(SnnError, match="truncated or altered"):
        storage.read_json(tmp_path / "a.json")


def test_a_checkpoint_must_be_ours_whole_and_no_newer(tmp_path):
    path, weights = tmp_path / "a.ckpt", {"w": torch.full((9,), 7, dtype=torch.uint8)}
    ours = {"format": 1, "bundle": {}, "protocol": {}, "weights": weights}
    for content, message in [({"state_dict": {}}, "not an snnfuse"), ({"snnfuse": ours | {"format": 2}}, "format 2")]:
        torch.save(content, path)
        with pytest.raises(SnnError, match=message):
            storage.read_checkpoint(path)
    torch.save({"snnfuse": ours}, path)
    assert storage.read_checkpoint(path)["snnfuse"]["weights"]["w"].sum() == 63
    data = path.read_bytes()
    for damaged in (data[:-40], data.replace(b"\7" * 9, b"\6" * 9)):
        path.write_bytes(damaged)
        with pytest.raises(SnnError, match="truncated, altered"):
            storage.read_checkpoint(path)


def test_a_file_or_folder_in_the_way_is_named_and_kept(tmp_path):
    storage.write_json(tmp_path / "folder" / "file", 1)
    with pytest.raises(SnnError, match="a folder has that name"):
        storage.write_json(tmp_path / "folder", 2)
    with pytest.raises(SnnError, match="file is a file, not a folder"):
        storage.write_json(tmp_path / "folder" / "file" / "deeper" / "still", 2)
    assert storage.read_json(tmp_path / "folder" / "file") == 1
