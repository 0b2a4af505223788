import gzip
import shutil
import struct

import numpy as np
import pytest

import snn
from snn.cli import main
from snn.storage import read_arrays
from snn.training.convert import Features, read_mnist, read_nmnist, read_plain_arrays, read_shd, write_splits
from tests.training.published import nmnist_bytes, write_heidelberg
from tests.training.tiny import tiny_bundle

IMAGES = np.zeros((4, 28, 28), np.uint8)
IMAGES[:, 5:20, 5:20] = np.random.default_rng(0).integers(256, size=(4, 15, 15))
LABELS = np.array([7, 0, 9, 3], np.uint8)


def assert_is_the_mnist_sample(samples):
    np.testing.assert_allclose(samples.features, IMAGES.reshape(4, 784) / 255, rtol=1e-6)
    assert (samples.labels.tolist(), samples.features.dtype) == (LABELS.tolist(), np.float32)


@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(("name", "header", "newline"), [("m.csv", True, "\r\n"), ("m é.csv.gz", False, "\n")])
def test_mnist_csv_reads_the_same_however_it_was_saved(tmp_path, label_first, name, header, newline):
    table = np.roll(np.column_stack([IMAGES.reshape(4, 784), LABELS]), int(label_first), axis=1)
    lines = [",".join(map(str, row)) for row in table]
    if header:
        lines.insert(0, ",".join(np.roll([*map(str, range(784)), "label"], int(label_first))))
    data = (newline.join(lines) + newline).encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert_is_the_mnist_sample(read_mnist(tmp_path / name)["train"])


def write_idx(folder):
    images, labels = struct.pack(">4i", 2051, 4, 28, 28) + IMAGES.tobytes(), struct.pack(">2i", 2049, 4) + bytes(LABELS)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    (folder / "t10k-images.idx3-ubyte").write_bytes(images)
    (folder / "t10k-labels.idx1-ubyte").write_bytes(labels)
    return folder / "t10k-images.idx3-ubyte"


def test_mnist_reads_from_idx_files_and_keras_archives(tmp_path):
    write_idx(tmp_path)
    np.savez(tmp_path / "mnist.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    for source in (tmp_path, tmp_path / "mnist.npz"):
        assert_is_the_mnist_sample(read_mnist(source)["train"])
        assert_is_the_mnist_sample(read_mnist(source)["test"])


def test_a_truncated_or_enormous_idx_file_is_refused(tmp_path):
    path = write_idx(tmp_path)
    for data, message in ((path.read_bytes()[:-1], "truncated"), (struct.pack(">4i", 2051, 2**30, 28, 28), "limit")):
        path.write_bytes(data)
        with pytest.raises(snn.SnnError, match=message):
            read_mnist(tmp_path)


def test_a_csv_whose_label_column_is_unclear_is_refused(tmp_path):
    np.savetxt(tmp_path / "m.csv", np.ones((2, 785)), "%d", ",")
    with pytest.raises(snn.SnnError, match="cannot tell"):
        read_mnist(tmp_path / "m.csv")


def test_plain_arrays_are_flattened_and_scaled_and_their_labels_checked(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(IMAGES))
    np.save(tmp_path / "y.npy", LABELS[:, None].astype(float))
    assert_is_the_mnist_sample(read_plain_arrays(tmp_path / "x.npy", tmp_path / "y.npy", scale=255)["train"])
    for labels, message in ((LABELS / 2, "whole numbers"), (LABELS[:3], "each of 4 samples")):
        np.savez(tmp_path / "both.npz", features=IMAGES, labels=labels)
        with pytest.raises(snn.SnnError, match=message):
            read_plain_arrays(tmp_path / "both.npz")


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_stratified_disjoint_complete_and_seeded(tmp_path, seed):
    labels = np.random.default_rng(seed).choice(4, 203, p=[0.6, 0.2, 0.15, 0.05])
    source = {"train": Features(labels, np.arange(203.0)[:, None])}
    assert write_splits(source, tmp_path / "a", seed=seed) == {"train": 146, "validation": 16, "test": 41}
    parts = {name: read_arrays(tmp_path / "a" / f"{name}.npz") for name in ("train", "validation", "test")}
    assert sorted(np.concatenate([part["features"][:, 0] for part in parts.values()])) == list(range(203))
    assert np.abs(np.bincount(parts["test"]["labels"], minlength=4) - np.bincount(labels) * 41 / 203).max() <= 1
    for other, same in ((seed, True), (seed + 1, False)):
        write_splits(source, tmp_path / "b", seed=other, overwrite=True)
        assert ((tmp_path / "b" / "test.npz").read_bytes() == (tmp_path / "a" / "test.npz").read_bytes()) == same


def test_snn_data_overwrites_only_when_asked_and_then_leaves_no_stale_split(tmp_path):
    command = ["data", "digits", f"--out-dir={tmp_path}"]
    main(command)
    with pytest.raises(SystemExit, match="not empty"):
        main(command)
    main([*command, "--overwrite", "--validation-fraction=0"])
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["provenance.json", "test.npz", "train.npz"]


def test_shd_seconds_become_exact_milliseconds(tmp_path):
    seconds, units = [[0.0, 0.25, 1.1708984375], [], [0.5]], [[699, 0, 3], [], [12]]
    write_heidelberg(tmp_path / "ssc_valid.h5", seconds, units, [19, 0, 4])
    (tmp_path / "ssc_test.h5.gz").write_bytes(gzip.compress((tmp_path / "ssc_valid.h5").read_bytes()))
    splits = read_shd(tmp_path)
    assert splits.keys() == {"validation", "test"}
    for samples in splits.values():
        assert {name: array.tolist() for name, array in samples.arrays().items()} == {
            "labels": [19, 0, 4],
            "event_sample": [0, 0, 0, 2],
            "event_channel": [699, 0, 3, 12],
            "event_time_ms": [0, 250, 1170.8984375, 500],
        }


def test_faulty_shd_files_are_named(tmp_path):
    write_heidelberg(tmp_path / "a_train.h5", [[0.1, 0.2], [0.1]], [[1], [1]], [0, 1])
    shutil.copy(tmp_path / "a_train.h5", tmp_path / "data.h5")
    (tmp_path / "cut_train.h5").write_bytes((tmp_path / "data.h5").read_bytes()[:900])
    for name, message in (("a_train", "equal lengths"), ("data", "in the name"), ("cut_train", "truncated")):
        with pytest.raises(snn.SnnError, match=message):
            read_shd(tmp_path / f"{name}.h5")


def test_nmnist_decodes_the_same_from_a_folder_and_a_zip(tmp_path):
    folder = tmp_path / "set" / "Train" / "7"
    folder.mkdir(parents=True)
    (folder / "00001.bin").write_bytes(nmnist_bytes((33, 1, 1, 2**23 - 1), (0, 240, 0, 0), (2, 33, 0, 8)))
    (folder / "._00001.bin").write_bytes(b"macOS")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    for source in (tmp_path / "set", folder.parent, archive):
        arrays = read_nmnist(source)["train"].arrays()
        assert (arrays["labels"].tolist(), arrays["event_channel"].tolist()) == ([7], [1156 + 34 + 33, 33 * 34 + 2])
        assert arrays["event_time_ms"].tolist() == pytest.approx([8388.607, 8.2])  # row 240 marks a clock overflow
    for data, message in ((b"1234", "truncated"), (nmnist_bytes((34, 0, 0, 0)), "outside")):
        (folder / "00002.bin").write_bytes(data)
        with pytest.raises(snn.SnnError, match=f"00002.bin.*{message}"):
            read_nmnist(tmp_path / "set")


def test_the_public_subsets_convert(real_data, tmp_path):
    counts = write_splits(read_mnist(real_data / "mnist_5k.csv.gz"), tmp_path)
    assert counts == {"train": 3600, "validation": 400, "test": 1000}
    assert np.bincount(read_arrays(tmp_path / "test.npz")["labels"]).tolist() == [100] * 10
    splits = read_nmnist(real_data / "nmnist_1100.zip")
    assert (len(splits["train"].labels), len(splits["test"].labels)) == (1000, 100)
    assert splits["train"].labels[:5].tolist() == [5, 0, 4, 1, 9]  # as MNIST begins
    assert all(290 < times.max() < 340 for times in splits["test"].times)  # three saccades of 100 ms


def test_sequences_keep_their_time_axis_and_their_labels(tmp_path):
    spikes = np.random.default_rng(0).random((10, 6, 3, 3)) < 0.5
    np.savez(tmp_path / "own.npz", features=spikes, labels=np.arange(10))
    main(["data", "arrays", str(tmp_path / "own.npz"), "--sequences", f"--out-dir={tmp_path / 'data'}"])
    encoder = snn.DatasetEncoder("prebinned_spikes")
    binding = snn.DatasetSnapshotBinding(tmp_path / "data" / "train.npz", "x", "own", "train", encoder, target_id="y")
    resolved, (labels,) = snn.resolve_dataset_snapshot_binding(tiny_bundle().graph, binding)
    np.testing.assert_array_equal(resolved.tensors["x"], spikes[labels.value].reshape(7, 6, 9).swapaxes(0, 1))


def test_faulty_plain_arrays_are_blamed_on_the_right_file(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 2)))
    np.save(tmp_path / "one_hot.npy", np.eye(4))
    with pytest.raises(snn.SnnError, match=r"one_hot\.npy: expected one label"):
        read_plain_arrays(tmp_path / "x.npy", tmp_path / "one_hot.npy")
    with pytest.raises(snn.SnnError, match=r"\(samples, time, channels\)"):
        read_plain_arrays(tmp_path / "x.npy", tmp_path / "one_hot.npy", sequences=True)
    with pytest.raises(snn.SnnError, match=r"numpy\.save"):
        read_plain_arrays(tmp_path / "table.csv")
