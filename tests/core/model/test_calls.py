import numpy as np
import pytest
import torch

import snn
from snn import SnnError, ms
from snn.graph.recipe import CrossEntropy, StopGradient, TrainSpec
from snn.storage import read_arrays, write_arrays
from tests.core.networks import layer, reference, spikes


def test_recordings_are_named_and_chosen():
    net = layer()
    h = net.populations["h"]
    net.expose(h.spikes, h.voltage, name="hidden")
    net.expose(h.spikes, name="one")
    net.expose(net.projections["x_h"].current)
    model, inputs = reference(net), {"x": spikes()}
    exposed = {"hidden_0", "hidden_1", "one", "x_h_current"}
    assert model(inputs).recordings.keys() == exposed
    assert model(inputs, record="full").recordings.keys() == exposed | {
        "h.spikes",
        "h.voltage",
        "x_h.current",
        "h_h.current",
    }
    assert not model(inputs, record="none").recordings
    run = model(inputs, record=["one", h.voltage], count=["h"])
    assert list(run.recordings) == ["one", "h.voltage"]
    assert torch.equal(run.counts["h"], run.recordings["one"].sum(0))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (spikes(), {}, "expected a dict"),
        ({"y": spikes()}, {}, r"expected the inputs \['x'\], got \['y'\]"),
        ({"x": spikes(width=7)}, {}, r"input 'x': expected shape \('time', 'batch', 6\).*\(30, 2, 7\)"),
        ({"x": spikes(0)}, {}, "no empty axis"),
        ({"x": spikes().numpy()}, {}, "expected a torch tensor"),
        ({"x": spikes().double()}, {}, r"torch\.float64.*\.double\(\)"),
        ({"x": spikes().to("meta")}, {}, "is on meta, but the model is on cpu"),
        ({"x": spikes()}, {"record": ["h.volts"]}, "h.volts"),
        ({"x": spikes()}, {"count": ["g"]}, "count.*'g'"),
        ({"x": spikes()}, {"interventions": [snn.DropSpikes("g", 0.5)]}, "DropSpikes.*'g'"),
        ({"x": spikes()}, {"interventions": [snn.ScaleProjection("g", 2)]}, "ScaleProjection.*'g'"),
        ({"x": spikes()}, {"interventions": [snn.AddPoissonSpikes("h", 2000)]}, "at most 1000 Hz"),
    ],
)
def test_a_bad_call_is_named(inputs, options, message):
    with pytest.raises(SnnError, match=message):
        reference(layer())(inputs, **options)


def test_a_call_leaves_nothing_behind():
    model = reference(layer(snn.LIF(noise_mv=3.0)))
    before = torch.get_rng_state()
    first, again, other = (model({"x": spikes()}, seed=seed).state["h.voltage"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_stream_gives_what_its_tensor_gives():
    class Lazy:
        shape = (30, 2, 6)

        def read(self, start, stop, device):
            return spikes()[start:stop]

    lazy, whole = (reference(layer())({"x": x}, record=["x.value"]) for x in (Lazy(), spikes()))
    assert torch.equal(lazy.outputs["y"], whole.outputs["y"])
    assert torch.equal(lazy.recordings["x.value"], spikes().float())


def test_interventions_change_spikes_at_their_rate_and_leave_the_voltage():
    model, inputs = reference(layer(size=100, recurrent=False)), {"x": spikes(60, 8)}
    base, dropped, added = (
        model(inputs, record="full", interventions=changes).recordings
        for changes in ([], [snn.DropSpikes("h", 0.25)], [snn.AddPoissonSpikes("h", 100 * snn.Hz)])
    )
    fired = base["h.spikes"] > 0
    assert dropped["h.spikes"][fired].mean().item() == pytest.approx(0.75, abs=0.02)
    assert added["h.spikes"][~fired].mean().item() == pytest.approx(0.1, abs=0.01)
    assert not dropped["h.spikes"][~fired].any() and added["h.spikes"][fired].all()
    assert torch.equal(dropped["h.voltage"], base["h.voltage"]) and torch.equal(added["h.voltage"], base["h.voltage"])


def test_dropped_spikes_do_not_reach_their_targets():
    run = reference(layer())({"x": spikes()}, record="full", interventions=[snn.DropSpikes("h", 1)])
    assert not run.recordings["h_h.current"].any() and not run.outputs["y"].any()


def test_scaling_a_projection_lasts_for_one_call():
    model, inputs = reference(layer()), {"x": spikes()}
    scaled = model(inputs, interventions=[snn.ScaleProjection("x_h", 2)])
    assert torch.equal(scaled.state["x_h.current"], 2 * model(inputs).state["x_h.current"])


def test_a_disabled_projection_delivers_nothing():
    run = reference(layer(enabled=False))({"x": spikes()}, record="full")
    assert not run.recordings["x_h.current"].any() and not run.recordings["h.spikes"].any()


@pytest.mark.parametrize("stopped", ["h.spikes", "x_h.current", "middle.value"])
def test_stop_gradient_stops_the_gradient_and_keeps_the_values(stopped):
    net = layer(recurrent=False)
    middle = snn.ops.linear(net.populations["h"].spikes, size=4, name="middle")
    y = net.output("z", snn.readouts.SpikeCount(source=middle, classes=2, name="top"))
    recipe = TrainSpec([CrossEntropy(prediction=y, target="label")], stop_gradients=[StopGradient.at(stopped)])
    plain, cut = reference(net), snn.Model(snn.compile(net, training=recipe), backend="reference")
    outputs = [model({"x": spikes()}).outputs["z"] for model in (plain, cut)]
    sum(outputs).sum().backward()
    assert torch.equal(*outputs)
    assert plain.parameter("x_h.weight").grad.any()
    assert cut.parameter("x_h.weight").grad is None or not cut.parameter("x_h.weight").grad.any()
    assert torch.equal(cut.parameter(*y.parameters).grad, plain.parameter(*y.parameters).grad)


def test_the_recipe_supplies_the_surrogate_unless_the_model_is_given_one():
    recipe = TrainSpec([CrossEntropy(prediction="y", target="label")], surrogate=snn.ArcTan())
    bundle = snn.compile(layer(), training=recipe)
    assert snn.Model(bundle).surrogate == snn.ArcTan()
    assert snn.Model(bundle, surrogate=snn.Boxcar()).surrogate == snn.Boxcar()


def test_a_saved_state_continues_the_run(tmp_path):
    model, x = reference(layer(snn.LIF(noise_mv=1.0), delay=3 * ms)), spikes()
    snn.save_runtime_state(tmp_path / "état 1", model({"x": x[:11]}, seed=-(2**70)).state)
    resumed = model({"x": x[11:]}, snn.load_runtime_state(tmp_path / "état 1"))
    assert torch.equal(resumed.state["h.voltage"], model({"x": x}, seed=-(2**70)).state["h.voltage"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"snnfuse_state_format": 3}, "has format 3"),
        ({"values:h.voltage": np.full((2, 5), np.nan)}, "h.voltage"),
        ({"noise_seed": "x"}, "noise seed"),
    ],
)
def test_a_newer_or_damaged_state_file_is_refused(tmp_path, change, message):
    snn.save_runtime_state(tmp_path / "s", reference(layer())({"x": spikes()}).state)
    write_arrays(tmp_path / "s", read_arrays(tmp_path / "s") | change)
    with pytest.raises(SnnError, match=message):
        snn.load_runtime_state(tmp_path / "s")


def test_a_state_must_fit_the_network_and_the_batch():
    state = reference(layer())({"x": spikes()}).state
    with pytest.raises(SnnError, match="another network"):
        reference(layer(dt=0.5))({"x": spikes()}, state)
    with pytest.raises(SnnError, match=r"'h\.voltage': expected shape \(3, 5\)"):
        reference(layer())({"x": spikes(batch=3)}, state)


def test_loading_weights_is_all_or_nothing():
    model, other = reference(layer()), reference(layer(), seed=1).weights()
    before = model.weights()
    with pytest.raises(SnnError, match=r"'out_projection\.weight': expected shape \(5, 3\)"):
        model.load_weights(other | {"out_projection.weight": torch.zeros(3, 5)})
    torch.testing.assert_close(model.weights(), before)
    model.load_weights(other)
    torch.testing.assert_close(model.weights(), other)
    assert not torch.equal(before["x_h.weight"], other["x_h.weight"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: reference(layer(), seed=None), r"Model\(seed=\): expected a whole number"),
        (lambda: reference(layer(), memory_budget="1GB"), "memory_budget.*'1GB'"),
        (lambda: reference(layer())({"x": spikes()}, seed=0.5), "seed: expected a whole number"),
        (lambda: reference(layer())({"x": spikes()}, count=5), "count: expected a name"),
        (lambda: reference(layer())({"x": spikes()}, record=[["h.spikes"]]), "record: expected a name"),
        (lambda: reference(layer())({"x": spikes()}, interventions=[snn.DropSpikes("h", 0.5, "1")]), "seed of Drop"),
        (lambda: reference(layer()).load_weights([1.0]), "expected the parameters.*got a list"),
        (lambda: (m := reference(layer())).load_weights(dict.fromkeys(m.weights(), "1")), "array of numbers"),
        (lambda: snn.Model(snn.compile(layer()), backend="cpu").double().backend, "float64"),
        (lambda: snn.Model(snn.compile(layer()), backend="cpu").double()({"x": spikes()}), "float64"),
    ],
)
def test_a_bad_setting_is_an_snn_error(use, message):
    with pytest.raises(SnnError, match=message):
        use()


def test_one_element_stands_for_a_list_of_it():
    net = layer()
    h, model = net.populations["h"], reference(net, memory_budget=1e9)
    run = model({"x": spikes()}, record=h.spikes, count=h, interventions=snn.AddPoissonSpikes("h", 1000))
    assert run.recordings["h.spikes"].all() and (run.counts["h"] == 30).all()


def test_a_sparse_tensor_is_an_input_like_any_other():
    model = snn.Model(snn.compile(layer()), backend="cpu")
    assert torch.equal(*(model({"x": x}).outputs["y"] for x in (spikes(), spikes().to_sparse())))


def test_a_count_mask_leaves_steps_out_of_the_counts(backend, device):
    model, x = snn.Model(snn.compile(layer()), backend=backend).to(device), spikes(12, density=0.6).to(device)
    mask = spikes(12, width=1, density=0.5, seed=1)[..., 0].to(device)
    run = model({"x": x}, record="h.spikes", count="h", count_mask=mask)
    expected = (run.recordings["h.spikes"] * mask[..., None]).sum(0)
    assert torch.equal(run.counts["h"], expected) and 0 < expected.sum() < run.recordings["h.spikes"].sum()
    with pytest.raises(snn.SnnError, match=r"count_mask.*shape \(12, 2\)"):
        model({"x": x}, count="h", count_mask=mask.T)


def test_counting_spikes_does_not_make_a_run_that_fits_its_budget_run_twice():
    net = snn.Network("counted", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    h = net.population("h", size=160, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta())
    net.output("v", h.voltage)
    model, spikes = snn.Model(snn.compile(net), backend="cpu", memory_budget=30_000), torch.ones(10, 2, 4)
    for count in (), ("h",):
        chunks = []
        model({"x": spikes}, count=count, progress=chunks.append)
        assert chunks == [10]
