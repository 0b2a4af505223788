import gc
import json
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import snn
from snn import DatasetEncoder
from snn.execution import simulation
from snn.inputs.protocol import RESERVED
from snn.inputs.streams import PoissonStream
from tests.core.execution.support import checkpoint, noisy_bundle
from tests.core.inputs.support import bundle, event_arrays, snapshot, spikes, timestamped
from tests.core.networks import layer

X = spikes(20, 9)
LABELS = np.arange(9)
RATES = dict(features=np.random.default_rng(0).random((9, 4)), labels=LABELS), DatasetEncoder("rate_poisson", 20, 600)


def run(**fields):
    return snn.simulate(snn.ExecutionSpec(**{"bundle": bundle(), "backend": "reference", "device": "cpu"} | fields))


def assert_same(a, b, **tolerance):
    for part in ("outputs", "recordings", "final_state"):
        torch.testing.assert_close(getattr(a, part), getattr(b, part), **{"rtol": 0, "atol": 0} | tolerance)


def routes(folder):
    return {
        "dense": dict(inputs={"x": torch.tensor(X)}),
        "events": dict(event_bindings=[snn.EventStreamBinding("x", **event_arrays(X))]),
        "prebinned": dict(
            dataset_binding=snapshot(folder, dict(features=X, labels=LABELS), DatasetEncoder("prebinned_spikes"))
        ),
        "timestamped": dict(dataset_binding=snapshot(folder, timestamped(X), DatasetEncoder("event_bin", 20))),
    }


def test_the_same_spikes_give_identical_outputs_by_every_route(tmp_path, backend, device):
    first, *others = (run(**route, backend=backend, device=device) for route in routes(tmp_path).values())
    assert first.recordings["hidden"].sum() > 0
    for other in others:
        assert_same(first, other)


def test_counts_weigh_as_much_as_their_value(tmp_path, backend, device):
    counts = X * np.arange(4)
    binding = snapshot(tmp_path, dict(features=counts, labels=LABELS), DatasetEncoder("prebinned_counts"))
    expected = snn.Model(bundle(), backend="reference")({"x": torch.tensor(counts).float()}).recordings["hidden"]
    assert torch.equal(
        run(dataset_binding=binding, backend=backend, device=device).recordings["hidden"].cpu(), expected
    )


def test_a_simulation_is_the_model_without_gradients():
    result, expected = run(inputs={"x": X}, seed=3), snn.Model(bundle(), 3, "reference")({"x": torch.tensor(X)})
    assert torch.equal(result.outputs["out"], expected.outputs["out"]) and not result.outputs["out"].requires_grad
    assert result.metrics["rates_hz"]["h"] == pytest.approx(expected.recordings["hidden"].mean().item() * 1000)
    assert json.loads(json.dumps(result.metrics))["backend"] == "reference"


def test_generated_spikes_and_protocols_are_the_resolvers(tmp_path):
    graph, binding = bundle().graph, snapshot(tmp_path, *RATES, shuffle=True, target_id="y")
    poisson = [snn.PoissonInputBinding("x", 20, 5, (100, 400), 1, True)]
    for route, resolved in [
        (dict(dataset_binding=binding), snn.resolve_dataset_snapshot_binding(graph, binding)[0]),
        (dict(poisson_bindings=poisson), snn.resolve_poisson_input_bindings(graph, bindings=poisson)),
    ]:
        result = run(**route)
        assert_same(result, run(inputs=resolved.tensors))
        assert result.metrics["execution_protocol"] == resolved.protocol


@pytest.mark.parametrize("size", [1, 7])
def test_a_snapshot_gives_the_same_results_in_any_batch_size(tmp_path, size):
    fields = dict(bundle=noisy_bundle(0), dataset_binding=snapshot(tmp_path, *RATES), recording="full")
    state = run(**fields).runtime_state
    whole, batched = (run(**fields, runtime_state=state, options={"batch_size": n}) for n in (9, size))
    assert_same(whole, batched, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(whole.runtime_state.history, batched.runtime_state.history)
    assert batched.metrics["execution_protocol"]["dataset"]["batch_size"] == size


def test_each_batch_gets_noise_and_interventions_of_its_own(tmp_path):
    binding = snapshot(tmp_path, dict(features=X & False, labels=LABELS), DatasetEncoder("prebinned_spikes"))
    fields = dict(dataset_binding=binding, options={"batch_size": 1})
    added = run(**fields, interventions=[snn.AddPoissonSpikes("h", 300)]).recordings["hidden"]
    noisy = run(**fields, bundle=noisy_bundle(1), recording=["h.voltage"]).recordings["h.voltage"]
    assert added.unique(dim=1).shape[1] == noisy.unique(dim=1).shape[1] == 9


@pytest.mark.parametrize("field", sorted(RESERVED))
def test_no_route_lets_a_caller_override_a_reserved_field(tmp_path, field):
    poisson = dict(poisson_bindings=[snn.PoissonInputBinding("x", 5, 2, (1.0,), 0)])
    network = bundle()
    for route in (*routes(tmp_path).values(), poisson):
        with pytest.raises(snn.SnnError, match=f"reserved fields.*{field}"):
            snn.simulate(snn.ExecutionSpec(bundle=network, protocol={field: {}}, **route))


def test_a_snapshot_cannot_be_combined_with_other_inputs(tmp_path):
    dense, events, prebinned, _ = routes(tmp_path).values()
    for other in (dense, events, dict(poisson_bindings=[snn.PoissonInputBinding("x", 20, 9, (1.0,), 0)])):
        with pytest.raises(snn.SnnError, match="cannot be combined"):
            run(**prebinned, **other)


def test_recordings_are_chosen_and_leave_outputs_alone():
    choices = {"none": set(), "observables": {"hidden"}, ("h.voltage", "hidden"): {"h.voltage", "hidden"}}
    full = run(inputs={"x": X}, recording="full")
    assert {"hidden", "h.spikes", "h.voltage"} < full.recordings.keys()
    for choice, names in choices.items():
        result = run(inputs={"x": X}, recording=choice)
        assert result.recordings.keys() == names and torch.equal(result.outputs["out"], full.outputs["out"])


def test_interventions_act_as_objects_or_as_rows():
    def hidden(**fields):
        return run(inputs={"x": X}, **fields).recordings["hidden"]

    assert not hidden(interventions=[snn.DropSpikes("h", 1)]).any()
    assert hidden(interventions=[snn.AddPoissonSpikes("h", 1000)]).all()
    assert not hidden(options={"inference_overrides": {"projection_scales": {"x_h": 0}}}).any()
    row = {"kind": "drop_spikes", "population_id": "h", "probability": 0.5, "seed": 2}
    thinned = hidden(options={"inference_interventions": [row]})
    assert torch.equal(thinned, hidden(interventions=[snn.DropSpikes("h", 0.5, 2)]))
    assert 0 < thinned.sum() < hidden().sum()


def test_a_checkpoint_supplies_weights_and_if_need_be_the_bundle(tmp_path):
    path, expected = checkpoint(tmp_path / "a.ckpt", bundle(), seed=5), run(inputs={"x": X}, seed=5)
    assert not torch.equal(run(inputs={"x": X}).outputs["out"], expected.outputs["out"])
    assert_same(run(inputs={"x": X}, checkpoint=path), expected)
    assert_same(run(inputs={"x": X}, checkpoint=path, bundle=None), expected)
    with pytest.raises(snn.SnnError, match="another graph"):
        run(inputs={"x": X}, checkpoint=path, bundle=bundle(dt=0.5))


def test_a_poisson_run_split_in_two_equals_the_whole():
    def part(steps, state=None):
        poisson = [snn.PoissonInputBinding("x", steps, 2, (400,), 1)]
        return run(bundle=noisy_bundle(1), poisson_bindings=poisson, runtime_state=state, recording=["h.voltage"])

    first = part(13)
    parts = [first.recordings["h.voltage"], part(17, first.runtime_state).recordings["h.voltage"]]
    assert torch.equal(torch.cat(parts), part(30).recordings["h.voltage"])


def test_a_graph_without_inputs_takes_a_duration():
    network = noisy_bundle(1, driven=False)
    result = run(bundle=network, options={"duration_ms": 7, "batch_size": 2}, recording=["h.voltage"])
    assert result.recordings["h.voltage"].shape == (7, 2, 6)
    with pytest.raises(snn.SnnError, match=r"no input.*duration_ms"):
        run(bundle=network)


def test_a_state_that_is_not_finite_is_an_error_that_names_it(backend, device):
    network, inputs = bundle(c=4), {"c": torch.full((5, 2, 4), -3e38)}
    with pytest.raises(snn.SnnError, match=r"diverged: state 'h.voltage'"):
        run(bundle=network, inputs=inputs, backend=backend, device=device)


def test_memory_does_not_grow_with_the_duration(monkeypatch):
    windows, draw = [], PoissonStream.draw
    monkeypatch.setattr(PoissonStream, "draw", lambda self, a, b: windows.append(b - a) or draw(self, a, b))
    network, peaks = bundle(x=20_000), []
    for steps in (1, 600, 3_000):
        poisson = [snn.PoissonInputBinding("x", steps, 8, (1.0,), 0)]
        tracemalloc.start()
        run(bundle=network, poisson_bindings=poisson, recording="none", backend="cpu")
        peaks.append((tracemalloc.get_traced_memory()[1], max(windows)))
        tracemalloc.stop()
    assert peaks[2][0] < 1.2 * peaks[1][0] and peaks[2][1] == peaks[1][1]


def test_a_long_run_shows_progress(monkeypatch, capsys):
    spec = snn.ExecutionSpec(bundle=bundle(), inputs={"x": X}, backend="reference")
    monkeypatch.setattr(simulation, "PROGRESS_DELAY_S", 0)
    snn.simulate(spec)
    assert not capsys.readouterr().err
    snn.simulate(replace(spec, seed=1), progress=True)
    assert "100%" in capsys.readouterr().err


REFUSALS = {
    "no bundle": (dict(bundle=None), "expected a bundle"),
    "unknown option": (dict(options={"epochs": 1}), r"options may hold only.*\['epochs'\]"),
    "batched replay": (dict(options={"batch_size": 2}), "applies to a snapshot"),
    "unknown intervention": (dict(options={"inference_interventions": [{"kind": "lesion"}]}), "lesion"),
    "incomplete intervention": (dict(options={"inference_interventions": [{"kind": "drop_spikes"}]}), "probability"),
    "unknown population": (dict(interventions=[snn.DropSpikes("z", 0.5)]), "'z'"),
    "unknown recording": (dict(recording=["z"]), "'z'"),
    "unknown device": (dict(device="tpu"), "auto, cpu, cuda"),
    "absent device": (dict(device="cuda:99"), "not available"),
    "negative seed": (dict(seed=-1), "seed"),
    "empty window": (dict(bundle=bundle(mask=True), inputs={"x": X, "valid": np.zeros((20, 9))}), "empty window"),
    "enormous recording": (
        dict(inputs={}, poisson_bindings=[snn.PoissonInputBinding("x", 10**8, 64, (1.0,), 0)]),
        r"recordings \['hidden'\].*limit",
    ),
}


@pytest.mark.parametrize(("fields", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_request_is_refused_before_any_step(monkeypatch, fields, message):
    monkeypatch.setattr(snn.kernels, "scan", lambda *_, **__: pytest.fail("the simulation started"))
    with pytest.raises(snn.SnnError, match=message):
        run(**{"inputs": {"x": X}} | fields)


def test_a_state_of_another_batch_size_is_refused():
    with pytest.raises(snn.SnnError, match="batch size is 2"):
        run(inputs={"x": X[:, :2]}, runtime_state=run(inputs={"x": X}).runtime_state)


def test_a_users_step_is_traced_again_for_each_simulation():
    gain = [1.0]

    class Scaled(snn.Neuron, name="scaled_by_a_variable"):
        def step(self, state, drive, c, spike):
            return {"voltage": state.voltage + gain[0] * drive.jump}

    net = snn.Network("scaled", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 1), signal_type="spikes")
    cell = net.population("cell", size=1, neuron=Scaled())
    net.connect(x, cell.excitatory, name="x_cell", synapse=snn.Delta(), weight=snn.Constant(1.0))
    net.output("v", cell.voltage)
    spec = snn.ExecutionSpec(bundle=snn.compile(net), inputs={"x": torch.ones(3, 1, 1)})
    for gain[0] in (1.0, 2.0):
        assert snn.simulate(spec).outputs["v"][-1].item() == 3 * gain[0]


def test_simulations_of_one_bundle_share_no_result_and_do_not_keep_it_alive():
    def run(bundle, seed):
        drive = snn.PoissonInputBinding("x", steps_count=30, batch_size=2, rates_hz=(200,), seed=seed)
        return snn.simulate(snn.ExecutionSpec(bundle=bundle, poisson_bindings=[drive], seed=seed, recording="full"))

    bundle = snn.compile(layer())
    for seed in range(4):
        torch.testing.assert_close(
            run(bundle, seed).recordings, run(snn.compile(layer()), seed).recordings, rtol=0, atol=0
        )
    graph = weakref.ref(bundle.graph)
    del bundle
    gc.collect()
    assert graph() is None


@pytest.mark.parametrize("route", ["snapshot", "arrays"])
def test_rates_leave_out_masked_steps(route, tmp_path):
    net, x = layer(), torch.rand(40, 3, 6, generator=torch.Generator().manual_seed(0)) < 0.3
    valid = torch.arange(40)[:, None] < torch.tensor([10, 25, 40])
    if route == "arrays":
        net.input("valid", shape=("time", "batch"), signal_type="mask")
        data = {"inputs": {"x": x, "valid": valid}}
    else:
        snn.write_snapshot(tmp_path / "s.npz", features=x.numpy(), labels=[0, 1, 2], valid=valid.numpy())
        encoder = snn.DatasetEncoder("prebinned_spikes")
        binding = snn.DatasetSnapshotBinding(tmp_path / "s.npz", "x", "toy", "test", encoder, mask_key="valid")
        data = {"dataset_binding": binding, "options": {"batch_size": 2}}
    result = snn.simulate(snn.ExecutionSpec(bundle=snn.compile(net), recording=["h.spikes"], device="cpu", **data))
    each = [1000 * result.recordings["h.spikes"][:n, i].mean().item() for i, n in enumerate([10, 25, 40])]
    assert result.metrics["rates_hz"]["h"] == pytest.approx(np.mean(each)) and np.mean(each) > 0
