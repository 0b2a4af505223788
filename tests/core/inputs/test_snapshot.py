import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import snn
from snn import DatasetEncoder
from snn.storage import file_digest
from tests.core.inputs.support import encoded, graph, snapshot, spikes, timestamped

X = spikes(12, 20)
FEATURES = np.random.default_rng(0).random((20, 4))
LABELS = np.arange(20) % 3
RATE = DatasetEncoder("rate_poisson", 150, 400, seed=5)
PREBINNED = DatasetEncoder("prebinned_spikes")
EVENTS = DatasetEncoder("event_bin", 12)
CASES = {
    "rate": (dict(features=FEATURES, labels=LABELS), RATE),
    "prebinned": (dict(features=X, labels=LABELS), PREBINNED),
    "events": (timestamped(X), EVENTS),
    "latency": (dict(features=FEATURES, labels=LABELS), DatasetEncoder("latency", 12)),
}


def read(opened, positions, **keywords):
    return opened.batch(positions, **keywords).to("cpu").inputs["x"].numpy()


def events(times, samples=None, channels=None, count=1):
    zeros = np.zeros(len(times), int)
    samples, channels = (zeros if axis is None else axis for axis in (samples, channels))
    return dict(event_time_ms=times, event_sample=samples, event_channel=channels, labels=np.arange(count))


def test_the_protocol_records_selection_encoding_and_targets(tmp_path):
    arrays = dict(pixels=FEATURES, digits=LABELS.astype(">u2"), notes=np.array([{}], object))
    keywords = dict(feature_key="pixels", label_key="digits", sample_cap=5, shuffle=True, order_seed=9)
    binding = snapshot(tmp_path, arrays, RATE, target_id="digit", **keywords)
    resolved, (target,) = snn.resolve_dataset_snapshot_binding(graph(0.5), binding, "cpu", 2)
    protocol, selected = resolved.protocol, torch.randperm(20, generator=torch.Generator().manual_seed(9))[:5].tolist()
    source = {"kind": "dataset_snapshot", "path": str(binding.path), "digest": file_digest(binding.path)}
    source["arrays"] = {"features": "pixels", "labels": "digits"}
    assert protocol["binding_schema"] == "tools/snnsim.dataset-snapshot-binding/v1"
    assert protocol["dataset"] == dict(identity="toy", split="test", sample_cap=5, batch_size=5, shuffle=True)
    assert protocol["seeds"] == {"execution": 2, "dataset_order": 9, "encoder": 5}
    assert protocol["timing"] == {"dt_ms": 0.5, "steps": 300, "duration_ms": 150}
    encoder = protocol["dataset_binding"].pop("encoder")
    assert encoder.items() > dict(kind="rate_poisson", duration_ms=150, max_rate_hz=400, seed=5).items()
    expected = dict(source=source, sample_count=20, selected_indices=selected, order_seed=9, target_id="digit")
    assert protocol["dataset_binding"] == expected
    assert protocol["targets"] == [dict(target_id="digit", shape=[5], dtype="int64", source=target.source)]
    assert (target.source, target.value.tolist()) == (source | {"array": "digits"}, LABELS[selected].tolist())
    assert (resolved.tensors["x"].shape, resolved.tensors["x"].dtype) == ((300, 5, 4), torch.float32)


def test_simulation_may_omit_the_target(tmp_path):
    assert snn.resolve_dataset_snapshot_binding(graph(), snapshot(tmp_path, *CASES["rate"]))[1] == ()


@pytest.mark.parametrize("case", CASES)
def test_a_sample_is_encoded_the_same_in_any_batch_order_or_worker(tmp_path, case):
    binding = snapshot(tmp_path, *CASES[case])
    whole, opened = encoded(graph(), binding), pickle.loads(pickle.dumps(snn.open_snapshot(graph(), binding)))
    assert whole.any()
    for size in (1, 7, 20):
        parts = [read(opened, range(i, min(i + size, 20))) for i in range(0, 20, size)]
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
    shuffled = snn.open_snapshot(graph(), replace(binding, shuffle=True, sample_cap=9))
    np.testing.assert_array_equal(read(shuffled, [8, 2, 2]), whole[:, shuffled.selected[[8, 2, 2]]])


def test_a_large_batch_stays_a_stream_of_the_same_spikes(tmp_path):
    binding = snapshot(tmp_path, *CASES["rate"])
    long = snn.open_snapshot(graph(), replace(binding, encoder=replace(RATE, duration_ms=10**7)))
    stream = long.batch(range(20)).to("cpu").inputs["x"]
    np.testing.assert_array_equal(stream.read(100, 150, "cpu"), encoded(graph(), binding)[100:])


def test_each_feature_scales_the_maximum_rate(tmp_path):
    binding = snapshot(tmp_path, CASES["rate"][0], DatasetEncoder("rate_poisson", 2500, 400))
    counts, chance = encoded(graph(0.5), binding).sum(0), FEATURES * 0.2
    assert (
        stats.kstest(((counts - 5000 * chance) / np.sqrt(5000 * chance * (1 - chance))).ravel(), "norm").pvalue > 0.01
    )


def test_each_epoch_is_encoded_afresh(tmp_path):
    opened = snn.open_snapshot(graph(), snapshot(tmp_path, *CASES["rate"]))
    assert (read(opened, [0], epoch=1) != read(opened, [0], epoch=2)).any()
    assert (read(opened, [0], epoch=1) == read(opened, [0], epoch=1)).all()


def test_prebinned_and_timestamped_spikes_are_kept_exactly(tmp_path):
    np.testing.assert_array_equal(encoded(graph(), snapshot(tmp_path, *CASES["prebinned"])), X)
    arrays, order = timestamped(X), np.random.default_rng(0).permutation(X.sum())
    types = {"event_sample": "u1", "event_time_ms": ">f2", "event_channel": "i1"}
    arrays |= {key: arrays[key][order].astype(dtype) for key, dtype in types.items()}
    np.testing.assert_array_equal(encoded(graph(), snapshot(tmp_path, arrays, EVENTS)), X)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_time_on_the_grid_starts_its_bin(tmp_path, dtype):
    count = 100 if dtype == "f2" else 100_000
    grid, encoder = np.arange(count), DatasetEncoder("event_bin", count / 10)
    versions = [grid / 10, grid * 0.1] + ([] if dtype == "f2" else [grid.astype(dtype) * np.array(0.1, dtype)])
    for times in versions:
        assert encoded(graph(0.1), snapshot(tmp_path, events(times.astype(dtype)), encoder))[:, 0, 0].all()


@pytest.mark.parametrize("dt_ms", [0.1, 1.0])
@pytest.mark.parametrize("kind", ["event_bin", "event_count"])
def test_events_cut_from_a_long_session_stay_in_their_bins(tmp_path, kind, dt_ms):
    seconds = (3_360_992 + np.arange(1000) * dt_ms) / 1000
    binding = snapshot(tmp_path, events((seconds - seconds[0]) * 1000), DatasetEncoder(kind, 1000 * dt_ms))
    assert (encoded(graph(dt_ms), binding)[:, 0, 0] == 1).all()


@pytest.mark.parametrize("dt_ms", [0.1, 2.0])
def test_the_grid_reaches_a_millionth_of_a_step_below_each_bin(tmp_path, dt_ms):
    def steps_of(*positions):
        arrays = events(np.array(positions) * dt_ms, channels=np.arange(len(positions)))
        binding = snapshot(tmp_path, arrays, DatasetEncoder("event_bin", 10 * dt_ms))
        return np.argwhere(encoded(graph(dt_ms), binding)[:, 0]).tolist()

    assert steps_of(-0.9e-6, 3 - 1.1e-6, 3 - 0.9e-6) == [[0, 0], [2, 1], [3, 2]]
    with pytest.warns(UserWarning, match="cropped 1 of 2 events"):
        assert steps_of(10 - 1.1e-6, 10 - 0.9e-6) == [[9, 0]]
    with pytest.raises(snn.SnnError, match="non-negative"):
        steps_of(-1.1e-6)


def test_bins_are_left_closed_and_right_open(tmp_path):
    arrays = events(np.array([0.0, 0.999999, 1.0, 1.5], "f4"), channels=np.arange(4))
    assert encoded(graph(), snapshot(tmp_path, arrays, EVENTS))[:, 0].argmax(0).tolist() == [0, 0, 1, 1]


def test_collisions_merge_and_late_events_are_cropped_and_counted(tmp_path):
    arrays = events([0.1, 0.2, 0.3, 5.0, 12.0, 1e30, 1.0, 1.1, 99], [0, 0, 0, 0, 0, 0, 1, 1, 1], count=2)
    with pytest.warns(UserWarning, match="cropped 2 of 6 events"):
        resolved, _ = snn.resolve_dataset_snapshot_binding(graph(), snapshot(tmp_path, arrays, EVENTS, sample_cap=1))
    assert resolved.tensors["x"].nonzero().tolist() == [[0, 0, 0], [5, 0, 0]]
    assert resolved.protocol["dataset_binding"]["encoder"] == dict(
        kind="event_bin",
        duration_ms=12,
        seed=0,
        timestamp_unit="ms",
        binning="floor_left_closed_right_open",
        retained_events=4,
        binary_collisions=2,
        cropped_events=2,
    )


def test_times_in_seconds_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="in seconds"):
        snn.open_snapshot(graph(), snapshot(tmp_path, events(np.arange(12) / 1000), EVENTS))


def test_a_snapshot_without_events_is_silent(tmp_path):
    assert not encoded(graph(), snapshot(tmp_path, events([], [], [], count=2), EVENTS)).any()


ONE = events([1.0])
REFUSALS = {
    "float labels": ("rate", dict(labels=LABELS * 1.0), {}, "one-dimensional integer"),
    "nested labels": ("rate", dict(labels=LABELS[:, None]), {}, "one-dimensional integer"),
    "no labels": ("rate", {}, dict(label_key="y"), r"lacks the arrays \['y'\]"),
    "fewer labels": ("rate", dict(labels=LABELS[1:]), {}, r"\(19, 4\).*got \(20, 4\)"),
    "integer features": ("rate", dict(features=X[0] * 1), {}, "floating point"),
    "byte pixels": ("rate", dict(features=(FEATURES * 255).astype("u1")), {}, "pixels in 0-255"),
    "float pixels": ("rate", dict(features=FEATURES * 255), {}, "pixels in 0-255"),
    "negative features": ("rate", dict(features=-FEATURES), {}, r"in \[0, 1\]"),
    "nan features": ("rate", dict(features=FEATURES * np.nan), {}, "finite"),
    "transposed features": ("rate", dict(features=FEATURES.T), {}, "swapped"),
    "images": ("rate", dict(features=FEATURES.reshape(20, 2, 2)), {}, "flatten"),
    "probability above one": ("rate", {}, dict(encoder=replace(RATE, max_rate_hz=1500)), "at most 1"),
    "no rate": ("rate", {}, dict(encoder=replace(RATE, max_rate_hz=None)), "max_rate_hz"),
    "no duration": ("rate", {}, dict(encoder=replace(RATE, duration_ms=None)), "duration_ms"),
    "duration off the grid": ("rate", {}, dict(encoder=replace(RATE, duration_ms=10.5)), "whole number of timesteps"),
    "enormous duration": ("rate", {}, dict(encoder=replace(RATE, duration_ms=1e15)), "limit"),
    "unknown encoder": ("rate", {}, dict(encoder=DatasetEncoder("phase")), "rate_poisson.*phase"),
    "cap of zero": ("rate", {}, dict(sample_cap=0), "sample_cap"),
    "cap past the count": ("rate", {}, dict(sample_cap=21), "sample_cap.*20, got 21"),
    "no identity": ("rate", {}, dict(dataset_id=""), "non-empty dataset_id"),
    "no split": ("rate", {}, dict(split=""), "non-empty split"),
    "not npz": ("rate", {}, dict(path="a.npy"), r"\.npz"),
    "unknown input": ("rate", {}, dict(input_id="z"), "bound to 'z'"),
    "newer format": ("rate", dict(snnfuse_format=2), {}, "format 2"),
    "prebinned counts": ("prebinned", dict(features=X * 2), {}, "binary"),
    "prebinned batch first": ("prebinned", dict(features=X.swapaxes(0, 1)), {}, "swapped"),
    "prebinned width": ("prebinned", dict(features=X[..., :3]), {}, r"\(time, 20, 4\), got shape \(12, 20, 3\)"),
    "prebinned duration": ("prebinned", {}, dict(encoder=replace(PREBINNED, duration_ms=12)), "takes no duration_ms"),
    "prebinned seed": ("prebinned", {}, dict(encoder=replace(PREBINNED, seed=1)), "takes no seed"),
    "event rate": ("events", {}, dict(encoder=replace(EVENTS, max_rate_hz=1)), "takes no max_rate_hz"),
    "integer times": ("events", ONE | dict(event_time_ms=[1]), {}, "floating point"),
    "negative time": ("events", ONE | dict(event_time_ms=[-1.0]), {}, "non-negative"),
    "nan time": ("events", ONE | dict(event_time_ms=[np.nan]), {}, "finite"),
    "microseconds": ("events", ONE | dict(event_time_ms=[1000.0]), {}, "sample 0.*lose every event.*unit"),
    "unknown sample": ("events", ONE | dict(event_sample=[1]), {}, "event_sample.*out of bounds"),
    "unknown channel": ("events", ONE | dict(event_channel=[4]), {}, "event_channel.*out of bounds"),
    "float channel": ("events", ONE | dict(event_channel=[1.0]), {}, "event_channel.*integer"),
    "unequal lengths": ("events", ONE | dict(event_channel=[1, 2]), {}, "equal lengths"),
    "shifted rates": ("rate", {}, dict(time_shift_ms=2), "constant in time"),
    "shifted targets": (
        "events",
        dict(y=np.ones((12, 20))),
        dict(time_shift_ms=2, step_targets={"y": "y"}),
        "mask_key",
    ),
    "shift past the end": ("events", {}, dict(time_shift_ms=12), "1 to 11 steps"),
    "certain dropout": ("events", {}, dict(channel_dropout=1), "below 1"),
    "empty mask": ("events", dict(m=np.zeros((12, 20))), dict(mask_key="m"), "sample 0 with no valid step"),
    "batch-first targets": ("events", dict(y=np.ones((20, 12))), dict(step_targets={"y": "y"}), "'y'.*swapped"),
    "short targets": ("events", dict(y=np.ones(19)), dict(sample_targets={"y": "y"}), "'y'.*20 samples"),
    "nan targets": ("events", dict(y=np.full(20, np.nan)), dict(sample_targets={"y": "y"}), "'y'.*finite"),
}


@pytest.mark.parametrize(("case", "arrays", "fields", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_snapshot_is_refused(tmp_path, case, arrays, fields, message):
    binding = replace(snapshot(tmp_path, CASES[case][0] | arrays, CASES[case][1]), **fields)
    with pytest.raises(snn.SnnError, match=message):
        snn.resolve_dataset_snapshot_binding(graph(), binding)


def test_a_snapshot_needs_a_single_spike_input(tmp_path):
    binding = snapshot(tmp_path, *CASES["rate"])
    for other in (graph(x=4, y=4), graph(mask=True)):
        with pytest.raises(snn.SnnError, match="single input"):
            snn.open_snapshot(other, binding)
    with pytest.raises(snn.SnnError, match=r"'spikes'.*'continuous'"):
        snn.open_snapshot(graph(c=4), replace(binding, input_id="c"))


def test_metadata_must_agree_with_the_snapshot(tmp_path):
    opened = snn.open_snapshot(graph(), snapshot(tmp_path, *CASES["rate"]))
    assert opened.protocol(0, {"dataset": {"split": "test", "url": "u"}})["dataset"]["url"] == "u"
    with pytest.raises(snn.SnnError, match="split as 'train'; the binding has 'test'"):
        opened.protocol(0, {"dataset": {"split": "train"}})


def test_stronger_features_fire_earlier_and_once(tmp_path):
    arrays = dict(features=np.array([[1, 0.5, 0.01, 0]]), labels=[0])
    dense = encoded(graph(), snapshot(tmp_path, arrays, DatasetEncoder("latency", 11)))
    assert np.argwhere(dense[:, 0]).tolist() == [[0, 0], [5, 1], [10, 2]]


@pytest.mark.parametrize("most", [3, 300])
def test_counts_survive_binned_or_as_events(tmp_path, most):
    counts = X * 1
    counts[2, 1, 3] = most
    as_events = {key: v if key == "labels" else v.repeat(counts[counts > 0]) for key, v in timestamped(counts).items()}
    binned = snapshot(tmp_path, dict(features=counts, labels=LABELS), DatasetEncoder("prebinned_counts"))
    for binding in (binned, snapshot(tmp_path, as_events, DatasetEncoder("event_count", 12))):
        np.testing.assert_array_equal(encoded(graph(), binding), counts)
    with pytest.raises(snn.SnnError, match="whole, non-negative"):
        encoded(graph(), snapshot(tmp_path, dict(features=X / 2, labels=LABELS), binned.encoder))


def test_continuous_features_are_replayed_or_held(tmp_path):
    for features, duration in [(X - 0.25, None), (X[0] - 0.25, 12)]:
        binding = snapshot(
            tmp_path, dict(features=features), DatasetEncoder("continuous", duration), "c", label_key=None
        )
        np.testing.assert_array_equal(encoded(graph(c=4), binding), np.broadcast_to(features, X.shape))


def test_masks_and_further_targets_follow_their_samples(tmp_path):
    valid = np.arange(12)[:, None] <= np.arange(20)
    arrays = dict(features=X, labels=LABELS, m=valid, y=FEATURES, z=np.where(valid[..., None], X, np.nan))
    keywords = dict(mask_key="m", sample_targets={"mean": "y"}, step_targets={"trace": "z"})
    batch = snn.open_snapshot(graph(mask=True), snapshot(tmp_path, arrays, PREBINNED, **keywords)).batch([7, 1])
    np.testing.assert_array_equal(batch.inputs["valid"], valid[:, [7, 1]])
    np.testing.assert_array_equal(batch.targets["mean"], FEATURES[[7, 1]].astype("f4"))
    np.testing.assert_array_equal(batch.targets["trace"], (X * valid[..., None])[:, [7, 1]])


def test_augmentation_shifts_whole_samples_and_drops_whole_channels(tmp_path):
    dense = np.zeros((12, 400, 4), bool)
    dense[[0, 6]] = True
    cases = [(timestamped(dense), EVENTS), (dict(features=dense, labels=np.arange(400)), PREBINNED)]
    bindings = [snapshot(tmp_path, *case, time_shift_ms=2, channel_dropout=0.25) for case in cases]
    sparse, binned = (snn.open_snapshot(graph(), binding) for binding in bindings)
    out = read(sparse, range(400), augment=True)
    np.testing.assert_array_equal(out, read(binned, range(400), augment=True))
    np.testing.assert_array_equal(out[:, [9]], read(sparse, [9], augment=True))
    np.testing.assert_array_equal(dense, read(sparse, range(400)))
    assert (out != read(sparse, range(400), augment=True, epoch=1)).any()
    kept, shifts = out.any(0), out[4:].any(2).argmax(0) - 2
    assert kept.mean() == pytest.approx(0.75, abs=0.04)
    assert stats.chisquare(np.bincount(shifts[kept.any(1)] + 2, minlength=5)).pvalue > 1e-3
    np.testing.assert_array_equal(out, np.isin(np.arange(12)[:, None] - shifts, [0, 6])[..., None] & kept)


def test_dropout_silences_rate_coded_channels_and_leaves_the_rest(tmp_path):
    opened = snn.open_snapshot(graph(), snapshot(tmp_path, *CASES["rate"], channel_dropout=0.5))
    plain, dropped = read(opened, range(20)), read(opened, range(20), augment=True)
    assert 0.3 < dropped.any(0).mean() < 0.7
    np.testing.assert_array_equal(dropped, plain & dropped.any(0))


def test_a_written_snapshot_opens(tmp_path):
    snn.write_snapshot(tmp_path / "s.npz", features=torch.tensor(X), labels=LABELS)
    binding = snn.DatasetSnapshotBinding(tmp_path / "s.npz", "x", "toy", "test", PREBINNED)
    np.testing.assert_array_equal(encoded(graph(), binding), X)


@pytest.mark.parametrize(
    ("duration", "shuffle", "message"),
    [(10 * snn.ms, False, "got 10 ms; leave out the unit"), (10, "false", "shuffle.*expected True or False")],
)
def test_a_setting_of_the_wrong_type_is_named(tmp_path, duration, shuffle, message):
    arrays = {"features": np.full((3, 4), 0.5), "labels": np.arange(3)}
    binding = snapshot(tmp_path, arrays, snn.DatasetEncoder("rate_poisson", duration, 100), shuffle=shuffle)
    with pytest.raises(snn.SnnError, match=message):
        encoded(graph(), binding)


@pytest.mark.parametrize("case", ["prebinned", "events"])
def test_a_time_shift_takes_the_mask_and_the_step_targets_along(tmp_path, case):
    arrays, encoder = CASES[case]
    valid, clock = np.arange(12)[:, None] < np.arange(20) % 12 + 1, np.arange(1, 13)[:, None].repeat(20, 1)
    keywords = dict(time_shift_ms=4, mask_key="valid", step_targets={"clock": "clock"})
    opened = snn.open_snapshot(
        graph(), snapshot(tmp_path, arrays | dict(valid=valid, clock=clock), encoder, **keywords)
    )
    seen = set()
    for epoch in range(6):
        batch = opened.batch(range(20), epoch=epoch, augment=True).to("cpu")
        assert batch.mask.any(0).all() and torch.equal(batch.mask, batch.targets["clock"] > 0)
        steps, samples = batch.mask.numpy().nonzero()
        origins = batch.targets["clock"].numpy()[steps, samples] - 1
        np.testing.assert_array_equal(batch.inputs["x"][steps, samples], X[origins, samples])
        seen |= set(steps - origins)
    assert seen == set(range(-4, 5))
