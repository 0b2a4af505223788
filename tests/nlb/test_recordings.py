from datetime import UTC, datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from snn.errors import SnnError
from snn.nlb import bin_spikes, prepare, read_data, read_recording
from tests.nlb.lab_files import histograms, poisson_times, write_nwb, write_phy

TIMES = poisson_times()
STARTS = np.arange(2.0, 56, 3)
TRIALS = {"start_time": STARTS, "stop_time": STARTS + np.linspace(0.5, 2, len(STARTS)), "go": STARTS + 0.3}
RECORDING = read_recording(TIMES)


@pytest.mark.parametrize(
    ("table", "align", "bin_ms"),
    [("recognition_table", "start_time", 20), ("encoding_table", "boundary1_time", 12.5)],
)
@pytest.mark.filterwarnings("ignore:OpticalSeries")
def test_a_real_files_counts_equal_those_of_pynwb_and_numpy(real_data, table, align, bin_ms):
    pynwb, path = pytest.importorskip("pynwb"), real_data / "human_units.nwb"
    with pynwb.NWBHDF5IO(path, "r") as io:
        file = io.read()
        times = [file.units.get_unit_spike_times(row) for row in range(len(file.units))]
        events, ids = file.intervals[table][align][:], file.units.id[:]
        places = file.electrodes["location"][:][file.units["electrodes"].data[:]].astype(str)
    spikes = bin_spikes(read_recording(path), table, align=align, window=(-500, 1500), bin_ms=bin_ms)
    assert_array_equal(spikes.counts, histograms(times, events, np.arange(-500, 1501, bin_ms)))
    assert_array_equal(spikes.units.ids, ids)
    assert_array_equal(read_recording(path, units=f"location={places[0]}").units.ids, ids[places == places[0]])
    whole = bin_spikes(read_recording(path), bin_ms=bin_ms)
    assert_array_equal(whole.counts.sum((0, 1)), [len(each) for each in times])


def test_a_file_that_pynwb_wrote_keeps_its_ids_columns_and_intervals(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    file = pynwb.NWBFile("a session", "id", datetime(2020, 1, 1, tzinfo=UTC))
    group = file.create_electrode_group("shank", "a shank", "cortex", file.create_device("probe"))
    for place in ("M1", "PMd"):
        file.add_electrode(group=group, location=place)
    file.add_unit_column("quality", "the sorter's label")
    for row, (unit, quality) in enumerate([(40, "good"), (7, "mua"), (12, "good")]):
        details = {"electrodes": [row % 2, 0], "electrode_group": group, "waveform_mean": np.zeros(4)}
        file.add_unit(
            id=unit, spike_times=TIMES[row], obs_intervals=[[0.0, 60.0 - 20 * row]], quality=quality, **details
        )
    file.add_trial_column("side", "the target")
    for trial, start in ((5, 30.0), (3, 10.0)):
        file.add_trial(id=trial, start_time=start, stop_time=start + 1, side=f"side {trial}", tags=["a", "b"])
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb", "w") as io:
        io.write(file)
    recording = read_recording(tmp_path / "a.nwb", units=["quality=good", "location=M1", "electrode_group=shank"])
    spikes = bin_spikes(recording, "trials")
    assert spikes.units.ids.tolist() == [40, 12] and spikes.trials.ids.tolist() == [5, 3]
    assert spikes.trials.column("side").tolist() == ["side 5", "side 3"]
    expected = histograms([TIMES[0], TIMES[2]], [30, 10], np.arange(0, 1001, 20)).astype(float)
    expected[0, :, 1] = np.nan
    assert_array_equal(spikes.counts, expected)


@pytest.mark.parametrize("seed", range(5))
def test_unequal_trials_in_any_order_and_bin_width_match_numpy(seed):
    rng = np.random.default_rng(seed)
    bin_ms, before, after = rng.uniform(0.5, 60), rng.uniform(-300, 0), rng.uniform(0, 100)
    start = rng.uniform(1, 55, 8)
    stop = start + rng.uniform(0.2, 2, 8)
    shuffled = read_recording([rng.permutation(times) for times in TIMES])
    spikes = bin_spikes(shuffled, {"start_time": start, "end": stop}, window=(before, after), end="end", bin_ms=bin_ms)
    for trial, counts in enumerate(spikes.counts):
        edges = np.arange(before, 1000 * (stop - start)[trial] + after, bin_ms)
        assert spikes.lengths[trial] == len(edges) - 1 and np.isnan(counts[len(edges) - 1 :]).all()
        assert_array_equal(counts[: len(edges) - 1], histograms(TIMES, [start[trial]], edges)[0])
        assert_allclose(spikes.times_ms[: len(edges) - 1], edges[:-1] + bin_ms / 2)


def test_a_sample_on_an_edge_starts_its_bin():
    recording = read_recording([np.arange(0, 3_000_000, 600)], time_unit="samples", sample_rate=30_000)
    spikes = bin_spikes(recording, {"start_time": np.arange(1, 90) * 1.1}, window=(-100, 300))
    assert (spikes.counts == 1).all()
    assert (bin_spikes(recording).counts == 1).all()


def test_a_continuous_recording_counts_every_spike_from_where_it_starts():
    late = [times + 5000 for times in TIMES]
    spikes = bin_spikes(read_recording(late), bin_ms=50)
    assert spikes.counts.shape[0] == 1 and 4999_000 < spikes.times_ms[0] < 5000_050
    assert_array_equal(spikes.counts, histograms(late, [0], np.append(spikes.times_ms - 25, spikes.times_ms[-1] + 25)))
    assert spikes.counts.sum() == sum(map(len, TIMES))


def test_a_spike_just_before_zero_adds_no_silence_before_the_recording():
    assert read_recording([np.append(-0.0003, TIMES[0])]).span[0] == -0.0003


def test_each_unit_is_counted_only_in_bins_that_were_wholly_observed(tmp_path):
    observed = [np.array([[10, 30], [0, 10]]), np.array([[2.05, 2.25], [5, 30]])]
    recording = read_recording(write_nwb(tmp_path / "a.nwb", TIMES[:2], {"trials": TRIALS}, observed))
    with pytest.warns(UserWarning, match="no unit was observed"):
        spikes = bin_spikes(recording, window=(0, 400), bin_ms=100)
    assert np.isnan(spikes.counts[0]).T.tolist() == [[False] * 4, [True, False, True, True]]
    assert spikes.trials.ids.tolist() == list(range(10))
    whole = bin_spikes(recording, bin_ms=300).counts[0]
    assert len(whole) == 100 and not np.isnan(whole[:, 0]).any() and np.isnan(whole[:17, 1]).all()


def test_no_unit_is_observed_in_a_bin_that_touches_the_invalid_times(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    file = pynwb.NWBFile("a session", "id", datetime(2020, 1, 1, tzinfo=UTC))
    for times in TIMES[:2]:
        file.add_unit(spike_times=times)
    for start in (2.0, 5.0, 8.0):
        file.add_trial(start_time=start, stop_time=start + 1)
    for start, stop in ((4.0, 7.0), (2.1, 2.25), (4.5, 4.6), (8.31, 8.32), (8.9, np.inf)):
        file.add_invalid_time_interval(start_time=start, stop_time=stop)
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb", "w") as io:
        io.write(file)
    recording = read_recording(tmp_path / "a.nwb")
    with pytest.warns(UserWarning):
        spikes, whole = bin_spikes(recording, "trials", bin_ms=100), bin_spikes(recording, bin_ms=100)
    expected = histograms(TIMES[:2], [2, 8], np.arange(0, 1001, 100)).astype(float)
    expected[0, 1:3] = expected[1, [3, 9]] = np.nan
    assert_array_equal(spikes.counts, expected)
    assert "invalid_times: 4 to 7 s" in spikes.notes[0] and spikes.notes[1].endswith("id 1.")
    assert np.flatnonzero(np.isnan(whole.counts[0, :90, 0])).tolist() == [21, 22, *range(40, 70), 83, 89]
    assert list(recording.tables) == ["trials"]


def test_units_that_share_an_id_are_numbered_by_row(tmp_path):
    recording = read_recording(write_nwb(tmp_path / "a.nwb", TIMES, id=[1, 2, 1, 2, 3, 1]), units="id=1")
    assert recording.units.ids.tolist() == [0, 2, 5] and "row numbers" in recording.notes[0]


def test_bins_beyond_the_recording_are_not_taken_for_silence():
    with pytest.warns(UserWarning, match=r"outside the recording.*trial 0, 2"):
        spikes = bin_spikes(RECORDING, {"start_time": [0.2, 30, 59.5]}, window=(-500, 2000), bin_ms=100)
    unknown = np.isnan(spikes.counts[..., 0])
    assert unknown[0].tolist() == [True] * 3 + [False] * 22 and not unknown[1].any()
    assert unknown[2, 14:].all() and not unknown[2, :10].any()


def test_a_phy_folder_is_read_with_its_labels_and_its_params_are_never_run(tmp_path):
    samples = {cluster: np.round(times * 25_000) for cluster, times in zip((9, 2, 30, 4), TIMES, strict=False)}
    params = f"open({str(tmp_path / 'ran')!r}, 'w')\ndat_path = 'C:\\Users\\x.bin'\nsample_rate = 25_000.0  # Hz\n"
    info = "cluster_id\tdepth\tgroup\n2\t100\tmua\n4\t200\t\n9\t300\tgood\n30\t400\tgood\n"
    labels = {"group": "cluster_id\tgroup\n2\tgood\n9\tmua\n30\tnoise\n77\tgood\n", "info": info}
    folder = write_phy(tmp_path / "sorted", samples, params, **labels)
    recording = read_recording(folder)
    assert recording.units.ids.tolist() == [2, 4, 9] and "noise: 30" in recording.notes[0]
    assert_array_equal(recording.spike_times[2], samples[9] / 25_000)
    assert read_recording(folder, units="group=good,noise").units.ids.tolist() == [2, 30]
    assert read_recording(folder, units="depth>=200").units.ids.tolist() == [4, 9]
    with pytest.warns(UserWarning, match="noise: 30"):
        in_samples = bin_spikes(recording, {"start_time": STARTS * 25_000}, window=(0, 100), time_unit="samples")
    assert_array_equal(in_samples.event_times_s, STARTS)
    (folder / "params.py").write_text(params + "sample_rate = float(input())\n")
    with pytest.raises(SnnError, match=r"params\.py has no line like.*--sample-rate"):
        read_recording(folder)
    (folder / "spike_clusters.npy").rename(folder / "spike_templates.npy")
    assert_array_equal(read_recording(folder, sample_rate=50_000).spike_times[0], samples[2] / 50_000)
    assert not (tmp_path / "ran").exists()


def test_backups_and_the_summary_of_an_earlier_sorting_label_no_cluster(tmp_path):
    samples = {0: np.arange(5), 1: np.arange(7)}
    kilosort = "cluster_id\tKSLabel\n0\tgood\n1\tmua\n"  # Kilosort writes this as cluster_group.tsv too.
    info = "cluster_id\tgroup\tn_spikes\n0\tnoise\t{}\n1\tgood\t7\n"
    folder = write_phy(tmp_path / "a", samples, group=kilosort, KSLabel=kilosort, info=info.format(6), notes="a\tb\n")
    recording = read_recording(folder)
    assert recording.units.ids.tolist() == [0, 1] and "out of date" in recording.notes[0]
    (folder / "cluster_info.tsv").write_text(info.format(5))
    assert read_recording(folder).units.ids.tolist() == [1]
    (folder / "cluster_group_old.tsv").write_text("cluster_id\tgroup\n0\tnoise\n1\tgood\n")
    (folder / "cluster_group.tsv").write_text("cluster_id\tgroup\n0\tgood\n1\tnoise\n")
    assert read_recording(folder).units.ids.tolist() == [0]


def test_a_phy_folder_in_seconds_is_not_read_as_samples(tmp_path):
    folder = write_phy(tmp_path / "a", {4: TIMES[0]})
    np.save(folder / "spike_times.npy", TIMES[0])
    with pytest.raises(SnnError, match="not whole numbers"):
        read_recording(folder)
    assert_array_equal(read_recording(folder, time_unit="s").spike_times[0], TIMES[0])


def test_spikes_from_pandas_keep_their_ids():
    pandas = pytest.importorskip("pandas")
    columns = {"time": np.concatenate(TIMES[:2]), "unit": np.repeat([8, 3], [len(TIMES[0]), len(TIMES[1])])}
    frame = pandas.DataFrame(columns)
    for source in (columns, frame, frame.groupby("unit")["time"].apply(np.array)):
        recording = read_recording(source)
        assert recording.units.ids.tolist() == [3, 8]
        assert_array_equal(recording.spike_times[1], TIMES[0])


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_spikes_of_different_channels_or_trials_are_never_merged(tmp_path, suffix):
    def read(**columns):
        np.savetxt(tmp_path / "a.csv", np.transpose([*columns.values()]), delimiter=",", header=",".join(columns))
        np.savez(tmp_path / "a.npz", **columns)
        return read_recording(tmp_path / f"a.{suffix}")

    times, units = TIMES[0], np.arange(len(TIMES[0])) % 2
    with pytest.raises(SnnError, match="unit 0 has more than one 'Channel'"):
        read(Channel=np.arange(len(times)) % 3, Unit=units, Timestamp=times)
    with pytest.raises(SnnError, match="start again in each 'trial'"):
        read(trial=times // 10, unit=units, time=times % 10)
    between_trials = times % 10 > 8
    recording = read(trial=np.where(between_trials, -1, times // 10), channel=units + 5, unit=units, time=times)
    assert recording.units.column("channel").tolist() == [5, 6]


def test_plain_spike_times_are_read_from_csv_npz_and_memory(tmp_path):
    times, units = np.concatenate(TIMES[:2]), np.repeat([8.0, 3.0], [len(TIMES[0]), len(TIMES[1])])
    np.savez(tmp_path / "a.npz", time=1000 * times, unit=units)
    np.savetxt(tmp_path / "a.csv", np.c_[times, units, units * 10], delimiter=",", header="time,unit,depth")
    for recording in (
        read_recording(tmp_path / "a.npz", time_unit="ms"),
        read_recording(tmp_path / "a.csv"),
        read_recording({3: list(TIMES[1]), 8: TIMES[0]}),
    ):
        assert recording.units.ids.tolist() == [3, 8] and recording.units.ids.dtype.kind == "i"
        assert_allclose(recording.spike_times[0], TIMES[1])
    assert read_recording(tmp_path / "a.csv", units="depth>50").units.ids.tolist() == [8]


@pytest.mark.parametrize(
    "text",
    [
        "trial_id,go_time,side\n7,2.5,left\n8,,left\n9,10.125,right\n",
        "\ufefftrial_id;go_time;side\r\n7;2,5;left\r\n8;NA;left\r\n9;10,125;right\r\n;;\r\n",
        "Trials of Monday\n\nTrial Id,Go Time,Side\n7.0,2.5,left\n8.0,NaN,left\n9.0,10.125,right\n",
        ",trial_id,go_time,side\n0,7,2.5, left\n1,8\n2,9,1.0125e1,right\n",
    ],
)
def test_a_trials_csv_is_read_as_people_save_it_and_a_missing_event_is_reported(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    with pytest.warns(UserWarning, match="id 8"):
        spikes = bin_spikes(RECORDING, tmp_path / "t.csv", align="go_time", window=(0, 100))
    assert spikes.trials.ids.tolist() == [7, 9] and spikes.event_times_s.tolist() == [2.5, 10.125]
    assert spikes.trials.column("side").tolist() == ["left", "right"]
    assert spikes.notes == ("Left out 1 trial(s) because 'go_time' is NaN or empty: id 8.",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start_time;x\n1,234;a\n2,345;b\n", "plain numbers.*'1,234'"),
        ("start_time\n1,5\n2,5\n", "line 2: it has 2 cells"),
        ("1.5,2.5\n3.5,4.5\n", "names the columns"),
        ("start_time,start_time\n1,2\n", "more than one column"),
        ("start_time\n", "has no trials"),
    ],
)
def test_a_doubtful_csv_is_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(SnnError, match=message):
        bin_spikes(RECORDING, tmp_path / "t.csv", window=(0, 100))


@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("TRUE", "FALSE")])
def test_a_csv_keeps_its_row_labels_and_its_truth_values(tmp_path, yes, no):
    (tmp_path / "t.csv").write_text(f",start_time,ok\n4,2.5,{yes}\n6,5,{no}\n9,8,{yes}\n")
    for where in ("ok=1", "ok!=0", "ok=true", "ok!=false"):
        assert bin_spikes(RECORDING, tmp_path / "t.csv", window=(0, 500), where=where).trials.ids.tolist() == [4, 9]


def test_an_event_that_was_left_at_zero_is_missing():
    trials = {"start_time": [0.5, 10, 20, 30], "go": [0, 10.5, 0, -1]}
    with pytest.warns(UserWarning, match="'go' is 0 or less.*id 2, 3"):
        assert bin_spikes(RECORDING, trials, align="go", window=(100, 2000)).trials.ids.tolist() == [0, 1]


def test_trials_are_selected_from_a_data_frame_that_keeps_its_index():
    pandas = pytest.importorskip("pandas")
    columns = {"start_time": [5, 9, 1], "ok": [True, False, True], "contrast": np.float32([0.1, 0.1, 0.2])}
    frame = pandas.DataFrame(columns | {"side": ["l", "r", "l"]}, index=[11, 12, 13])
    for where, ids in (("ok=true", [11, 13]), ("contrast=0.1", [11, 12]), (["side!=r", "start_time<2"], [13])):
        assert bin_spikes(RECORDING, frame, window=(0, 500), where=where).trials.ids.tolist() == ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": "reaches"}, "no interval table 'reaches'.*tables are: blocks, trials"),
        ({"align": "cue"}, "no column 'cue'; its columns are id, go, start_time, stop_time"),
        ({"trials": {"start_time": STARTS * 1000}, "window": (0, 100)}, "look like milliseconds"),
        ({"trials": {"start_time": STARTS * 30_000}, "window": (0, 100)}, "look like samples"),
        ({"trials": {"start_time": [1, 70, -9]}, "window": (0, 100)}, r"2 of 3 trials are outside .*\(id 1, 2\)"),
        ({"trials": {"start_time": [1], "stop_time": [np.inf]}}, "outside the recording"),
        ({"trials": {"start_time": [np.nan]}, "window": (0, 100)}, "no trial is left"),
        ({"trials": TRIALS | {"go": STARTS / 50}, "align": "go"}, "'go' seem to count from the start of each trial"),
        ({"window": (-0.5, 1.5)}, "shorter than one bin of 20 ms"),
        ({"window": (0, 0.001), "bin_ms": 0.001}, "no spikes in the window"),
        ({"window": (100, 0)}, "the earlier first"),
        ({"bin_ms": 0}, "positive number"),
        ({"bin_ms": 1e-7}, "past the limit"),
        ({"where": "go>1000"}, "no row is left by 'go>1000'"),
        ({"where": "go"}, "expected a condition"),
    ],
)
def test_bad_trials_are_named(tmp_path, arguments, message):
    recording = read_recording(write_nwb(tmp_path / "a.nwb", TIMES, {"trials": TRIALS, "blocks": TRIALS}))
    with pytest.raises(SnnError, match=message):
        bin_spikes(recording, **arguments)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (None, "no Units table"),
        ([np.empty(0)], "have no spikes"),
        ([each * 1000 for each in TIMES], "look like samples or milliseconds.*median interval"),
        ([np.round(each * 30_000) for each in TIMES], "look like samples or milliseconds.*whole numbers"),
        ([TIMES[0], np.array([1, np.nan])], "unit 1 has a spike time of nan"),
    ],
)
def test_bad_units_are_named(tmp_path, times, message):
    with pytest.raises(SnnError, match=rf"a\.nwb: .*{message}"):
        read_recording(write_nwb(tmp_path / "a.nwb", times))


@pytest.mark.parametrize("read", [read_data, prepare])
@pytest.mark.parametrize("dataset", [None, "mc_maze", "custom"])
def test_the_benchmarks_readers_send_other_recordings_here(tmp_path, read, dataset):
    with pytest.raises(SnnError, match=r"snn nlb latents .*a\.nwb --trials reaches .*read_recording"):
        read(write_nwb(tmp_path / "a.nwb", TIMES, {"reaches": TRIALS}), dataset)
    with pytest.raises(SnnError, match=r"Kilosort or phy folder.*snn nlb latents"):
        read(write_phy(tmp_path / "sorted", {1: np.arange(9)}), dataset)
