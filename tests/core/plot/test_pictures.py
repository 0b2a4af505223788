import itertools
import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

import snn
from snn import plot
from tests.core.execution.support import spike_times_of


def legend_of(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def rhythmic(hz, dt_ms, cells=1500):
    time_s = np.arange(round(1000 / dt_ms)) * dt_ms / 1000
    chance = 20 * dt_ms / 1000 * (1 + np.sin(2 * np.pi * hz * time_s))
    return np.random.default_rng(0).random((len(time_s), 1, cells)) < chance[:, None, None]


def test_raster_marks_each_spike_at_its_time_in_its_populations_band_and_colour():
    e, i = torch.zeros(10, 2, 4, requires_grad=True).clone(), np.zeros((10, 2, 3), dtype=np.uint8)
    e[3, 1, 2] = e[9, 0, 0] = i[5, 1, 1] = 1
    given = plt.subplots()[1]
    ax = plot.raster({"E": e, "I": i}, dt_ms=0.5, sample=1, ax=given)
    assert ax is given
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1.5, 2]], [[2.5, 5]]]
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert (ax.get_xlabel(), legend_of(ax)) == ("Time (ms)", ["E", "I"])


def test_raster_keeps_silent_populations_and_leaves_out_other_recordings():
    silent = np.zeros((5, 1, 2))
    recordings = {"recurrent": silent, "h.voltage": silent, "x_h_current": silent, "hidden_2": silent - 65}
    assert legend_of(plot.raster(recordings, dt_ms=1)) == ["recurrent"]


def test_a_million_spikes_are_one_faded_bitmap_even_in_a_vector_file(tmp_path):
    spikes = np.random.default_rng(0).random((2000, 1000), dtype=np.float32) < 0.5
    ax = plot.raster({"all": spikes}, dt_ms=1)
    ax.figure.savefig(tmp_path / "raster.svg")
    (line,) = ax.lines
    assert len(line.get_xdata()) == spikes.sum() and line.get_alpha() < 0.5
    assert (tmp_path / "raster.svg").stat().st_size < 2e6


@pytest.mark.parametrize("draw", [plot.raster, plot.population_rate, plot.spectrum])
def test_spike_times_draw_what_their_table_does(draw):
    rng, options = np.random.default_rng(0), {} if draw is plot.spectrum else {"sample": -2}
    tables = {"E": rng.random((300, 3, 8)) < 0.1, "I": rng.random((300, 3, 2)) < 0.3, "silent": np.zeros((300, 3, 1))}
    expected = draw(tables, dt_ms=0.5, **options)
    found = draw({name: spike_times_of(table, dt_ms=0.5) for name, table in tables.items()}, **options)
    assert (legend_of(found), found.axis()) == (legend_of(expected), expected.axis())
    for ours, theirs in zip(found.lines, expected.lines, strict=True):
        np.testing.assert_array_equal(ours.get_xydata(), theirs.get_xydata())


def test_a_window_of_spike_times_is_drawn_at_its_own_times():
    times = spike_times_of(rhythmic(43, 1)).window(400, 900)
    assert plot.raster(times).get_xlim() == (399.5, 900)
    assert plot.population_rate(times).lines[0].get_xdata()[[0, -1]].tolist() == [400, 899]
    assert plot.peak_frequency(times) == pytest.approx(43, abs=0.5)


def test_millions_of_spikes_become_an_image_of_their_density_with_no_table_of_time_by_cells(tmp_path):
    rng, count, size, duration = np.random.default_rng(0), 2_000_000, 1_000_003, 1_000_000
    steps = np.sort(rng.integers(duration // 2, duration, count))
    events = (torch.from_numpy(x).int() for x in (steps, 0 * steps, rng.integers(0, size // 4, count)))
    times = snn.SpikeTimes(*events, 0.1, size, 1, 0, duration)
    ax = plot.raster({"late": times, "silent": times.select(cells=slice(size // 2, None))})
    ax.figure.savefig(tmp_path / "raster.png")
    late, silent = (image.get_array()[..., 3] for image in ax.images)
    rows, columns = late.shape
    assert late[: rows // 4, columns // 2 + 1 :].min() > 0.3 and not silent.any() and not ax.lines
    assert not late[rows // 4 + 1 :].any() and not late[:, : columns // 2 - 1].any()
    assert ax.axis() == pytest.approx((-0.05, 100_000, -0.5, 1_500_004.5))
    assert legend_of(plot.population_rate({"late": times})) == ["late (mean 0.0 Hz)"]


def test_voltage_draws_the_chosen_cells_in_millivolts():
    trace = torch.linspace(-70, -50, 24).reshape(6, 1, 4).bfloat16()
    ax = plot.voltage({"h.spikes": torch.zeros(6, 1, 4), "h.voltage": trace}, dt_ms=2, cells=[3])
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [np.arange(6) * 2, trace[:, 0, 3].float()])
    assert (ax.get_ylabel(), legend_of(ax)) == ("Voltage (mV)", ["h.voltage[3]"])


@pytest.mark.parametrize("dt_ms", [0.1, 1])
def test_rate_and_spectrum_recover_a_known_rhythm(dt_ms):
    spikes = rhythmic(43, dt_ms)
    assert plot.population_rate({"E": spikes}, dt_ms=dt_ms).lines[0].get_ydata().mean() == pytest.approx(20, rel=0.05)
    frequencies, power = plot.spectrum({"E": spikes}, dt_ms=dt_ms).lines[0].get_data()
    assert frequencies[power.argmax()] == plot.peak_frequency(spikes, dt_ms=dt_ms) == pytest.approx(43, abs=0.5)
    near = abs(frequencies - 43) < 6
    assert np.trapezoid(power[near], frequencies[near]) == pytest.approx(20**2 / 2, rel=0.1)  # a sine's variance


def test_a_silent_population_has_no_peak_and_still_draws():
    silent = np.zeros((100, 1, 3))
    assert math.isnan(plot.peak_frequency(silent, dt_ms=1))
    ax = plot.spectrum({"E": silent}, dt_ms=1)
    ax.figure.canvas.draw()
    assert legend_of(ax) == ["E (flat)"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: plot.raster({"E": x}, dt_ms=1, sample=2), "sample 2 is out of range: 'E' holds 2"),
        (lambda x: plot.raster(x, dt_ms=1), "must map names to arrays"),
        (lambda x: plot.raster({"E": x[0, 0]}, dt_ms=1), r"'E' must be \(time, batch, cells\)"),
        (lambda x: plot.raster({"E": x}, dt_ms=snn.ms), "dt_ms must be a positive number"),
        (lambda x: plot.raster({"E": x}), "dt_ms must be a positive number"),
        (lambda x: plot.raster({"E": spike_times_of(x)}, dt_ms=2), "'E' has steps of 1 ms"),
        (lambda x: plot.raster({"E": spike_times_of(x)}, sample=2), "sample 2 is out of range: 'E' holds 2"),
        (lambda x: plot.voltage({"E": spike_times_of(x)}, dt_ms=1), "no voltage"),
        (lambda x: plot.raster({}, dt_ms=1), "no spikes"),
        (lambda x: plot.voltage({"E": x}, dt_ms=1), "no voltage"),
        (lambda x: plot.voltage({"v": x - 65}, dt_ms=1, cells=[3]), r"cells must lie in 0\.\.2"),
        (lambda x: plot.confusion_matrix(x[0]), "square"),
        (lambda x: plot.confusion_matrix(np.eye(2), labels="abc"), "expected 2 labels"),
        (lambda x: plot.circuit(x), "expected a network"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(snn.SnnError, match=message):
        draw(np.zeros((5, 2, 3)))


def test_learning_curves_average_each_epoch_of_a_sparse_log(tmp_path):
    log = "epoch,step,train_loss,val_accuracy,lr\r\n0,0,3,,\r\n0,1,1,,\r\n0,1,,0.5,\r\n,1,,,0.1\r\n1,2,0.5,0.75,\r\n"
    (tmp_path / "metrics.csv").write_bytes(log.encode("utf-8-sig"))
    left, right = plot.learning_curves(tmp_path).figure.axes
    assert left.lines[0].get_xydata().tolist() == [[1, 2], [2, 0.5]]
    assert right.lines[0].get_xydata().tolist() == [[1, 0.5], [2, 0.75]]
    assert (left.get_ylabel(), right.get_ylabel()) == ("Loss", "Accuracy")
    with pytest.raises(snn.SnnError, match="val_loss"):
        plot.learning_curves(tmp_path, metrics=["val_loss"])


def test_a_damaged_log_is_named_by_line(tmp_path):
    (tmp_path / "metrics.csv").write_text("epoch;train_loss;\n0;1;\n1;oops;\n")
    with pytest.raises(snn.SnnError, match=r"metrics\.csv, line 3"):
        plot.learning_curves(tmp_path / "metrics.csv")


def test_confusion_matrix_shows_counts_and_colours_by_share_of_the_true_class():
    ax = plot.confusion_matrix(torch.tensor([[3, 1], [0, 0]]))
    assert ax.images[0].get_array().tolist() == [[0.75, 0.25], [0, 0]]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(0, 0): "3", (1, 0): "1"}


def circuit(name="cell"):
    net = snn.Network("net")
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    cells = snn.components.ping(net, name=name, n_e=8, n_i=2, source=x, include_silent_recurrence=True)
    net.output("scores", snn.readouts.SpikeCount(source=cells.E.spikes, classes=3, name="readout"))
    return net


def test_circuit_has_a_separate_box_for_each_part_and_a_wire_for_each_projection():
    ax = plot.circuit(snn.Model(snn.compile(circuit())))
    boxes = [patch.get_bbox() for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    x, e, i, scores = boxes
    assert x.x1 < e.x0 == i.x0 < scores.x0
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert sum(isinstance(patch, FancyArrowPatch) for patch in ax.patches) == 5 + 1
    assert {"cell_E", "8 \N{MULTIPLICATION SIGN} COBA_LIF", "GABA\ndelay 0.1 ms"} <= {t.get_text() for t in ax.texts}


def test_circuit_shows_shapes_windows_and_learned_delays_and_drops_crowded_labels():
    net = snn.Network("net")
    x = net.input("x", shape=("time", "batch", 2, 8, 8), signal_type="spikes")
    maps, h = net.population("maps", shape=(3, 2, 2), neuron=snn.LIF()), net.population("h", size=4, neuron=snn.LIF())
    pooled = snn.ops.pool(x, size=2, operation="max", name="pooled")
    net.connect(pooled, maps.excitatory, name="conv", synapse=snn.Delta(), connectivity=snn.Conv2d(3))
    delay = snn.Learnable(1 * snn.ms, high=5 * snn.ms)
    net.connect(maps.spikes, h.excitatory, name="late", synapse=snn.Delta(), delay=delay)
    texts = {text.get_text().replace("\N{MULTIPLICATION SIGN}", "x") for text in plot.circuit(net).texts}
    assert {"3 x 2 x 2 LIF", "max pool 2\nConv2d(3)\nDelta", "Delta\nlearned delay\n0 to 5 ms"} <= {
        text.replace("CUBA_", "") for text in texts
    }
    for i in range(19):
        net.connect(maps.spikes, h.inhibitory, name=f"k{i}", synapse=snn.Delta())
    assert len(plot.circuit(net).texts) == 2 * 3  # two lines for each box


def test_names_are_drawn_as_typed(tmp_path):
    name = r"_$\oops^$"
    pictures = [
        plot.raster({name: np.ones((3, 2))}, dt_ms=1),
        plot.confusion_matrix(np.eye(2), labels=[name, "b"]),
        plot.circuit(circuit(name)),
    ]
    for ax in pictures:
        with plt.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(tmp_path / "picture.svg")
        assert name in (tmp_path / "picture.svg").read_text(encoding="utf-8")


def test_a_raster_shows_ternary_and_graded_spikes():
    ax = plot.raster({"h.spikes": np.array([[-1, 0], [0, 0.5]]), "g.spikes": np.eye(2)}, dt_ms=1)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0, 1], [2, 3]]


def test_weights_are_drawn_without_a_matrixs_absent_connections():
    values = torch.tensor([[[0.0, 1], [2, 3]], [[0, 2], [2, 8]]])[:, None] * torch.tensor([5.0, 1]).view(2, 1, 1)
    weights = snn.WeightSamples(torch.tensor([10.0, 20]), values, "uS", torch.tensor([[False, True], [True, True]]))
    course = plot.weight_course(weights, sample=1)
    assert [line.get_ydata().tolist() for line in course.lines] == [[1, 2], [2, 2], [3, 8], [2, 4]]
    assert course.lines[-1].get_xdata().tolist() == [10, 20] and course.get_ylabel() == "Weight (uS)"
    counts, edges, _ = plot.weight_histogram(weights, sample=1, bins=3).patches[0].get_data()
    assert counts.tolist() == [2, 0, 1] and edges.tolist() == [2, 4, 6, 8]
    small = plot.weight_course(snn.WeightSamples(weights.times_ms, values / 1000, "uS"), sample=1, lines=0)
    assert small.lines[0].get_ydata() == pytest.approx([1.5, 3]) and small.get_ylabel() == "Weight (nS)"
    with pytest.raises(snn.SnnError, match="sample 2 is out of range"):
        plot.weight_course(weights, sample=2)
    with pytest.raises(snn.SnnError, match=r"such as run.weights\['k.weight'\]"):
        plot.weight_histogram({"k.weight": weights})
