"""NIR against its own equations, and round trips. tests/peers compares with snnTorch."""

import h5py
import numpy as np
import pytest
import torch

import snn
from tests.core.nir.helpers import DT, assert_survives_round_trips, graph_of, imported, lif, model_of, nir, noise, run


@pytest.mark.parametrize("dt_ms", [0.1, 1])
def test_an_integrator_follows_its_closed_form_in_physical_units(dt_ms):
    graph = nir.NIRGraph.from_list(nir.LI(tau=np.array([0.02]), r=np.array([3.0]), v_leak=np.array([-1.0])))
    steps = round(40 / dt_ms)
    v = run(imported(graph, dt_ms, method="exact"), np.full((steps, 1, 1), 2.0))["output"].ravel()
    np.testing.assert_allclose(v, -1 + 6 * (1 - np.exp(-np.arange(1, steps + 1) * dt_ms / 20)), atol=2e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_recurrent_graph_with_biases_and_delays_matches_forward_euler(backend):
    rng, x = np.random.default_rng(0), noise(4)
    w, b, loop, out = rng.normal(1, 1, (3, 4)), rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=(2, 3))
    tau_syn, tau_mem, lags = np.array([2, 4, 8]) * DT, np.array([10, 5, 3]) * DT, np.array([0, 3, 3])
    r, leak, threshold, reset, w_in = (np.full(3, value) for value in (2.0, -0.2, 1.0, -0.5, 1.5))
    graph = graph_of(
        "input>w w>delay delay>cell cell>scale scale>loop loop>cell cell>spikes cell>out out>output",
        input=nir.Input([4]),
        w=nir.Affine(w, b),
        delay=nir.Delay((lags * DT).astype(np.float32)),
        cell=nir.CubaLIF(tau_syn, tau_mem, r, leak, threshold, reset, w_in),
        scale=nir.Scale(np.array([1.0, -2.0, 0.5])),
        loop=nir.Linear(loop),
        out=nir.Affine(out, np.array([0.5, -0.5])),
        spikes=nir.Output([3]),
        output=nir.Output([2]),
    )
    drive, current, v, spikes = x @ w.T + b, 0, leak, [np.zeros((2, 3))]
    for t in range(len(x)):
        late = np.stack([drive[t - lag, :, i] * (t >= lag) for i, lag in enumerate(lags)], axis=1)
        current = current + DT / tau_syn * (w_in * (late + (spikes[-1] * [1, -2, 0.5]) @ loop.T) - current)
        v = v + DT / tau_mem * (leak - v + r * current)
        spikes.append(v > threshold)
        v = np.where(spikes[-1], reset, v)
    ours, expected = run(imported(graph, backend=backend), x), np.array(spikes[1:])
    assert expected.sum() > 20
    np.testing.assert_array_equal(ours["spikes"], expected)
    np.testing.assert_allclose(ours["output"], expected @ out.T + [0.5, -0.5], atol=1e-6)


def test_a_cell_fires_above_its_threshold_and_not_at_it():
    graph = nir.NIRGraph.from_list(lif(2, tau=DT))
    assert run(imported(graph), [[[1.0, 1.001]]])["output"].tolist() == [[[0, 1]]]


def test_only_the_edge_that_closes_a_loop_waits_a_step():
    nodes = {"input": nir.Input([1]), "a": lif(1, threshold=0.5), "b": lif(1, threshold=0.5), "output": nir.Output([1])}
    net = snn.nir.from_nir(graph_of("input>b b>a a>b a>output", **nodes), dt=1 * snn.ms)
    delays = {name: projection.delay_steps for name, projection in snn.compile(net).graph.projections.items()}
    assert delays == {"input_to_b": 0, "b_to_a": 0, "a_to_b": 1}


def test_subgraphs_scalar_constants_image_shapes_and_odd_names_give_the_same_spikes(tmp_path):
    w = np.random.default_rng(0).random((3, 4))
    plain = nir.NIRGraph.from_list(nir.Linear(w), lif(3))
    inner = graph_of("in>cell cell>out", **{"in": nir.Input([3]), "cell": lif(()), "out": nir.Output([3])})
    nodes = {"input": nir.Input([2, 2]), "flat": nir.Flatten({"input": np.array([2, 2])}, 0), "w é": nir.Linear(w)}
    edges = [("input", "flat"), ("flat", "w é"), ("w é", "a layer.in"), ("a layer", "output")]
    nested = nir.NIRGraph(nodes | {"a layer": inner, "output": nir.Output([3])}, edges, type_check=False)
    expected = run(imported(plain), noise(4))["output"]
    assert expected.any() and torch.equal(run(imported(nested), noise(4))["output"], expected)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (nir.Threshold(np.ones(2)), r"'node' \(Threshold\)"),
        (nir.Conv1d(2, np.ones((1, 1, 1)), 1, 0, 1, 1, np.zeros(1)), r"'node' \(Conv1d\)"),
        (nir.IF(np.ones(2), np.ones(2), np.full(2, 2.0)), r"'node' \(IF\): v_reset lies above v_threshold"),
        (nir.Delay(np.full(2, 1.5 * DT)), r"'node' \(Delay\): 0.0015 s is not a whole number of steps"),
        (nir.Delay(np.full(2, -DT)), "not a whole number of steps"),
        (lif(2, tau=DT / 2), "forward Euler would overshoot"),
        (lif(2, tau=np.inf), "finite numbers in tau"),
        (lif(2, reset=2.0), "v_reset lies above v_threshold"),
        (lif(3), "3 values, but 2 channels"),
        (nir.Linear(np.ones((2, 5))), "takes 5 channels, but 'input' emits 2"),
    ],
)
def test_import_refuses_by_name(node, message):
    with pytest.raises(snn.SnnError, match=message):
        imported(graph_of("input>node node>output", input=nir.Input([2]), node=node, output=nir.Output([2])))


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("input>a a>b b>a b>output", "loop has no neuron"),
        ("input>a a>output b>output", "no input reaches NIR node 'b'"),
        ("input>a a>b b>c", "'c', which is not a node"),
        ("input>a a>b a>b b>output", "listed twice"),
    ],
)
def test_import_refuses_broken_wiring(edges, message):
    maps = {name: nir.Scale(np.ones(2)) for name in "ab"}
    with pytest.raises(snn.SnnError, match=message):
        imported(graph_of(edges, input=nir.Input([2]), output=nir.Output([2]), **maps))


def test_damaged_and_enormous_files_are_named(tmp_path):
    nir.write(path := tmp_path / "model.nir", nir.NIRGraph.from_list(lif(2)))
    (tmp_path / "cut.nir").write_bytes(path.read_bytes()[:500])
    with pytest.raises(snn.SnnError, match=r"cut\.nir is damaged"):
        snn.nir.from_nir(tmp_path / "cut.nir")
    with h5py.File(path, "a") as file:
        file.create_dataset("node/nodes/lif/extra", shape=(10**6, 10**6), dtype="f4", chunks=(1, 1000))
    with pytest.raises(snn.SnnError, match="past the limit"):
        snn.nir.from_nir(path)


def layer(neuron=None, synapse=None, dt_ms=1.0):
    net = snn.Network("layer", dt=dt_ms * snn.ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    h = net.population("h", size=5, neuron=neuron or snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=synapse or snn.ExponentialCurrent(tau=5 * snn.ms))
    net.output("spikes", h.spikes)
    return net


def test_export_writes_time_constants_in_seconds():
    model = model_of(layer(snn.LIF(tau_mem=20 * snn.ms), dt_ms=0.5))
    exact, euler = (snn.nir.to_nir(model, method=method).nodes["h"] for method in ("exact", "euler"))
    np.testing.assert_allclose([exact.tau_mem[0], exact.tau_syn[0]], [0.02, 0.005], rtol=1e-6)
    np.testing.assert_allclose(1 - 0.0005 / euler.tau_mem, np.exp(-0.5 / 20), rtol=1e-6)


def random_model(seed):
    """Three populations with every exportable synapse and constant, wired at random, with weights that have moved."""
    rng = np.random.default_rng(seed)
    net = snn.Network("random", dt=(dt_ms := rng.choice([0.5, 1.0])) * snn.ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    neuron = snn.LIF(tau_mem=snn.Learnable(8 * snn.ms), initial_voltage_mv=rng.uniform(-70, -55, 5), reset_mv=-68)
    a = net.population("a/1", size=5, neuron=neuron)
    b = net.population("b", size=3, neuron=snn.LIF(capacitance_nf=0.5, bias_na=float(rng.choice([0, 0.3]))))
    c = net.population("c", size=2, neuron=snn.LeakyIntegrator(initial_voltage=0.5))
    synapses = snn.Delta(), snn.Direct(), snn.Impulse(), *(snn.ExponentialCurrent(tau=t * snn.ms) for t in (2, 3))
    a_linear = snn.ops.linear(a.spikes, size=2, name="mix")
    pairs = (x, a), (x, b), (a.spikes, a), (a.spikes, b), (b.spikes, a), (b.spikes, b), (a_linear, c), (c.voltage, b)
    for i, (source, target) in enumerate(pairs):
        port = target.inhibitory if i > 1 and rng.random() < 0.4 else target.excitatory
        weight = rng.uniform(1, 9, (source.width, target.size))
        delay = None if rng.random() < 0.5 else int(rng.integers(1, 4)) * dt_ms * snn.ms
        net.connect(source, port, name=f"k{i}", synapse=rng.choice(synapses), weight=weight, delay=delay, p=0.8)
    for name, signal in {"first": a.spikes, "second": b.spikes, "third": c.voltage, "fourth": a_linear}.items():
        net.output(name, signal)
    model = model_of(net)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2
    return model


@pytest.mark.parametrize("seed", range(8))
def test_a_random_network_survives_two_round_trips(seed, tmp_path):
    model, method = random_model(seed), ("euler", "exact")[seed % 2]
    expected = run(model, noise(4), "x")
    assert expected["first"].any() and expected["second"].any()
    for _ in range(2):
        snn.nir.to_nir(model, tmp_path / "model.nir", method=method)
        assert nir.read(tmp_path / "model.nir").check_types()
        model = imported(tmp_path / "model.nir", model.bundle.graph.dt_ms, method=method)
        torch.testing.assert_close(run(model, noise(4), "x"), expected, atol=1e-4, rtol=1e-4)


def test_an_imported_bias_trains_and_exports_as_a_bias():
    graph = nir.NIRGraph.from_list(nir.Affine(np.ones((3, 4)) / 4, np.array([0.1, 0.2, 0.3])), lif(3))
    model = imported(graph)
    model({"input": torch.from_numpy(noise(4))}).outputs["output"].sum().backward()
    assert model.parameter("bias_to_lif.weight").grad.abs().min() > 0
    nodes = {type(node).__name__: node for node in snn.nir.to_nir(model).nodes.values()}
    assert set(nodes) == {"Input", "Affine", "LIF", "Output"}
    np.testing.assert_allclose(nodes["Affine"].bias, [0.1, 0.2, 0.3], rtol=1e-6)


@pytest.mark.parametrize(
    ("readout", "reduce"),
    [(snn.readouts.SpikeCount, lambda y: y.sum(0)), (snn.readouts.FinalVoltage, lambda y: y[-1])],
)
def test_a_readout_is_refused_unless_its_sequence_is_asked_for(readout, reduce):
    net = layer(snn.LIF(bias_na=1.0))
    net.output("scores", readout(source=net.populations["h"].spikes, classes=3, name="readout"))
    model = model_of(net)
    with pytest.raises(snn.SnnError, match=r"'readout'.*per_step=True"):
        snn.nir.to_nir(model)
    sequence = run(imported(snn.nir.to_nir(model, per_step=True)), noise(4), "x")["scores"]
    assert sequence.any()
    torch.testing.assert_close(reduce(sequence), run(model, noise(4), "x")["scores"])


@pytest.mark.parametrize(
    ("net", "outputs", "message"),
    [
        (layer(snn.LIF(refractory=2 * snn.ms)), None, "'h': NIR has no refractory period"),
        (layer(snn.LIF(reset="subtract", noise_mv=1)), None, "no subtractive reset and no membrane noise"),
        (layer(snn.Leaky(0.9)), None, "'h': NIR has no subtractive reset; only reset='hard'"),
        (layer(snn.IF(reset="subtract")), None, "'h': NIR has no subtractive reset"),
        (layer(snn.Leaky([1, 1, 1, 0.5, 0.5], reset="hard")), None, "only some cells have beta=1"),
        (layer(snn.COBA_LIF(), snn.AMPA()), None, "'h': NIR has no COBA_LIF"),
        (layer(synapse=snn.DoubleExponentialCurrent()), None, "'x_h': NIR has no DoubleExponentialCurrent"),
        (layer(), ["h.voltage"], "'h.voltage': a NIR cell emits its spikes"),
        (layer(), ["x_h.current"], "synapse's state"),
        (layer(), ["absent"], "outputs: expected some of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_refuses_by_name_and_writes_nothing(net, outputs, message, tmp_path):
    with pytest.raises(snn.SnnError, match=message):
        snn.nir.to_nir(model_of(net), tmp_path / "model.nir", outputs=outputs)
    assert not list(tmp_path.iterdir())


def test_what_the_chosen_outputs_do_not_need_is_left_out():
    net = layer()
    net.output("scores", snn.readouts.MeanVoltage(source=net.populations["h"].spikes, classes=3, name="readout"))
    with pytest.raises(snn.SnnError, match="'readout_integrator': NIR has no soft reset"):
        snn.nir.to_nir(model_of(net), per_step=True)
    assert set(snn.nir.to_nir(model_of(net), outputs=["spikes"]).nodes) == {"x", "x_h", "h", "spikes"}


@pytest.mark.parametrize(
    ("r", "options"),
    [(1.0, {}), (1.0, {"peer_dt": 1 * snn.s}), (1 / DT, {}), (1e4, {"peer_dt": 0.1 * snn.ms})],
)
def test_an_if_cell_adds_its_input_in_either_convention_and_fires_above_its_threshold(r, options):
    graph = nir.NIRGraph.from_list(nir.IF(np.full(2, r), np.ones(2), np.array([0.0, 0.5])))
    spikes = run(imported(graph, **options), np.full((10, 1, 2), 0.25))["output"][:, 0]
    assert [cell.nonzero().ravel().tolist() for cell in spikes.T] == [[4, 9], [2, 5, 8]]


def test_a_stated_step_holds_an_integrator_to_its_equation():
    graph = nir.NIRGraph.from_list(nir.I(np.ones(1)))
    voltage = run(imported(graph, peer_dt=1 * snn.ms), np.full((50, 1, 1), 3.0))["output"].ravel()
    np.testing.assert_allclose(voltage, 3 * DT * np.arange(1, 51), rtol=1e-5)


@pytest.mark.parametrize("method", ["euler", "exact"])
@pytest.mark.parametrize("synapse", [snn.Delta(), snn.ExponentialCurrent(tau=2 * snn.ms)], ids=repr)
@pytest.mark.parametrize(
    ("neuron", "kind"),
    [
        (snn.Leaky(snn.Learnable(np.linspace(0, 0.95, 5)), threshold=0.7, reset="hard"), "LIF"),
        (snn.Leaky(1.0, reset="hard"), "IF"),
        (snn.IF(threshold=np.linspace(1, 3, 5), reset="hard"), "IF"),
    ],
    ids=["leaky", "lossless", "if"],
)
def test_cells_without_units_survive_round_trips(neuron, kind, synapse, method, tmp_path):
    net, rng = snn.Network("unitless", dt=0.5 * snn.ms), np.random.default_rng(0)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    h = net.population("h", size=5, neuron=neuron)
    y = net.population("y", size=2, neuron=neuron.__class__(), spiking=False)
    weight, bias = rng.uniform(0, 0.4, (4, 5)), rng.uniform(0, 0.1, 5)
    net.connect(x, h.excitatory, name="x_h", synapse=synapse, weight=weight, bias=bias, delay=1 * snn.ms)
    net.connect(h.spikes, y.inhibitory, name="h_y", synapse=snn.Delta(), weight=rng.random((5, 2)), bias=[0.1, 0.2])
    net.output("spikes", h.spikes)
    net.output("voltage", y.voltage)
    assert type(snn.nir.to_nir(model_of(net)).nodes["h"]).__name__.removeprefix("Cuba") == kind
    assert_survives_round_trips(model_of(net), noise(4), tmp_path, method=method)
