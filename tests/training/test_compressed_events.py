"""SHD's files as they are published: gzipped or zipped."""

import gzip
import zipfile

import numpy as np
import pytest

import snn
from snn.training.convert import read_shd
from tests.training.published import write_heidelberg


@pytest.fixture
def plain(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "shd_train.h5"
    write_heidelberg(path, np.sort(rng.random((20, 500))), rng.integers(700, size=(20, 500)), np.arange(20))
    return path


def compress(plain, suffix, others=("__MACOSX/", "__MACOSX/._shd_train.h5")):
    path = plain.with_name(plain.name + suffix)
    if suffix == ".gz":
        path.write_bytes(gzip.compress(plain.read_bytes()))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(plain, plain.name)
            for name in others:
                archive.writestr(name, b"")
    return path


@pytest.mark.parametrize(("suffix", "reader"), [(".gz", gzip.GzipFile), (".zip", zipfile.ZipExtFile)])
def test_a_compressed_file_is_unpacked_in_one_pass(plain, suffix, reader, monkeypatch):
    expected, packed = read_shd(plain)["train"].arrays(), compress(plain, suffix)
    plain.unlink()
    monkeypatch.setattr(reader, "seek", lambda *_: pytest.fail("a seek can decompress the file from its start again"))
    for source in (packed, packed.parent):
        np.testing.assert_equal(read_shd(source)["train"].arrays(), expected)


def test_a_folder_with_several_copies_of_a_file_is_read_once(plain):
    compress(plain, ".gz"), compress(plain, ".zip")
    assert len(read_shd(plain.parent)["train"].labels) == 20
    plain.unlink()
    assert len(read_shd(plain.parent)["train"].labels) == 20


@pytest.mark.parametrize("suffix", [".gz", ".zip"])
def test_a_damaged_or_oversized_compressed_file_is_named(plain, suffix, monkeypatch):
    packed = compress(plain, suffix)
    whole = packed.read_bytes()
    for data in (whole[: len(whole) // 2], whole[:5000] + bytes(8) + whole[5008:], plain.read_bytes()):
        packed.write_bytes(data)
        with pytest.raises(snn.SnnError, match=f"shd_train.h5{suffix} is truncated, altered"):
            read_shd(packed)
    packed.write_bytes(whole)
    monkeypatch.setenv("SNN_MAX_GIB", str((plain.stat().st_size - 1) / 2**30))
    with pytest.raises(snn.SnnError, match=r"unpacked.*past the limit"):
        read_shd(packed)


def test_the_size_limit_counts_the_events_of_ragged_arrays(plain, monkeypatch):
    monkeypatch.setenv("SNN_MAX_GIB", str(99_000 / 2**30))  # 10,000 events take 100,000 bytes in a snapshot.
    with pytest.raises(snn.SnnError, match=r"the events of.*past the limit"):
        read_shd(plain)


def test_an_archive_of_several_files_is_refused(plain):
    with pytest.raises(snn.SnnError, match="expected one file in the archive, found 2"):
        read_shd(compress(plain, ".zip", others=["shd_test.h5"]))


def test_double_precision_times_keep_their_side_of_the_grid(tmp_path):
    write_heidelberg(tmp_path / "own_test.h5", [[0.9 - 1e-8, 0.9], []], [[0, 1], []], [0, 1], np.float64)
    times = read_shd(tmp_path)["test"].arrays()["event_time_ms"]
    np.testing.assert_allclose(times, [900 - 1e-5, 900], rtol=1e-12)
