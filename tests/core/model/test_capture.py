"""A call that recurs is captured and repeated, which must change nothing that a caller can see."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snn
from snn.kernels.capture.capture import Capture
from tests.core.model.test_backends import CASES, random_network
from tests.core.networks import layer, observed, spikes


@pytest.fixture(autouse=True)
def something_is_captured(repeats):
    yield
    assert repeats


@pytest.fixture
def build(backend, device):
    return lambda net=None: snn.Model(snn.compile(net or layer()), backend=backend).to(device)


@pytest.fixture
def draw(device):
    return lambda seed=0, steps=12: {"x": spikes(steps, density=0.3, seed=seed).to(device)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def as_first_calls(model, function, turns=6):
    """Each turn gives the bits that a copy of the model, which has captured nothing, gives. Weights keep changing."""
    for turn in range(turns):
        assert_same(function(model, turn), function(copy.deepcopy(model), turn))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.01)


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True, **options)


@pytest.mark.parametrize("case", ["lif", "coba"])
def test_learned_constants_and_noise(case, build, draw):
    model = build(layer(*CASES[case][:2], dt=0.5))
    as_first_calls(model, lambda m, turn: observed(m, draw(turn), seed=turn, record="full", count="h"))


@pytest.mark.parametrize("seed", [0, 1])
def test_random_networks_with_masks_and_every_readout(seed, build, device):
    net, inputs = random_network(seed)
    as_first_calls(build(net), lambda m, turn: observed(m, {k: x.roll(turn, 0).to(device) for k, x in inputs.items()}))


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_sparse_connections(p, build, device):
    model = build(layer(width=40, size=40, p=p))
    as_first_calls(model, lambda m, turn: observed(m, {"x": spikes(12, 2, 40, 0.5, turn).to(device)}))


LAYOUTS = {
    "plain": lambda x: x,
    "batch first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: torch.cat([x, ~x], 1)[:, : x.shape[1]],
    "strided": lambda x: x.repeat_interleave(2, 2)[..., ::2],
}


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("delay", [0, 2])
def test_large_inputs_in_any_layout(first, delay, build, device):
    def call(model, turn):
        arrange = LAYOUTS[first] if turn < 4 else list(LAYOUTS.values())[turn % 4]
        inputs = [{"x": arrange(spikes(20, 10, 700, 0.03, 2 * turn + i).to(device))} for i in range(1 + turn // 8)]
        outputs = [model(x).outputs["y"] for x in inputs]
        return outputs, gradients(sum(outputs).square().sum(), model)

    as_first_calls(build(layer(width=700, delay=delay * snn.ms)), call, 11)


@pytest.mark.parametrize("backend", ["cpu"])
def test_a_call_with_much_to_copy_is_not_captured(build, repeats):
    model, x = build(layer(size=500, recurrent=False)), {"x": spikes(100, 30)}
    as_first_calls(model, lambda m, turn: observed(m, x, record="h.voltage"))
    assert not repeats
    as_first_calls(model, lambda m, turn: observed(m, x))


def test_a_large_input_is_not_kept_and_may_not_change_early(build, device):
    model = build(layer(width=700))
    for _ in range(6):
        x = spikes(20, 10, 700).to(device)
        model({"x": x}).outputs["y"].sum().backward()
        held = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
        assert held() is None
    loss = model({"x": (x := spikes(20, 10, 700).to(device))}).outputs["y"].sum()
    expected = gradients(loss, model, retain_graph=True)
    x.zero_()
    if device.type == "cpu":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    else:  # it was copied
        assert_same(gradients(loss, model), expected)


def test_interventions_follow_their_arguments(build, draw):
    def call(model, turn):
        changes = [snn.ScaleProjection("x_h", 1 + turn // 4), snn.DropSpikes("h", 0.3, seed=turn)]
        return observed(model, draw(), interventions=changes)

    as_first_calls(build(), call, 8)


def test_a_chain_of_calls_keeps_its_results_and_gradients(build, draw):
    model, state, outputs = build(), None, []
    for turn in range(6):
        run = model(draw(turn), state)
        state = run.state
        outputs.append(run.outputs["y"])
    whole = model({"x": torch.cat([draw(turn)["x"] for turn in range(6)])}).outputs["y"]
    torch.testing.assert_close(sum(outputs), whole)
    expected = gradients(whole.square().sum(), model)
    for _ in range(3):
        found = gradients(sum(outputs).square().sum(), model, retain_graph=True)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_retained_graph_outlives_later_calls(build, draw):
    model, losses, first = build(), [], []
    for turn in range(6):
        losses.append(model(draw(turn)).outputs["y"].square().sum())
        first.append(gradients(losses[-1], model, retain_graph=True))
    assert_same([gradients(loss, model) for loss in losses], first)


def test_a_readout_has_second_derivatives(build, draw):
    def call(model, turn):
        weight = model.parameter("out_projection.weight")
        (slope,) = torch.autograd.grad(model(draw(turn)).outputs["y"].pow(3).sum(), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    as_first_calls(build(), call)


def test_losses_of_different_results_each_get_their_own_gradients(build, draw):
    def call(model, turn):
        run = model(draw(turn), record="h.voltage")
        losses = run.outputs["y"].square().sum(), run.recordings["h.voltage"].sum(), run.state["h.voltage"].sum()
        return [gradients(loss, model, retain_graph=True) for loss in losses[turn % 3 :]]

    as_first_calls(build(), call, 9)


def test_gradients_reach_the_input(build, draw):
    def call(model, turn):
        x = draw(turn)["x"].float().requires_grad_()
        return torch.autograd.grad(model({"x": x}).outputs["y"].square().sum(), x)

    as_first_calls(build(layer(synapse=snn.Direct(), signal_type="continuous", recurrent=False)), call)


def test_freezing_and_replacing_parameters(build, draw):
    def call(model, turn):
        run = model(draw(turn))
        wanted = [p for p in model.parameters() if p.requires_grad]
        return run.state["h.voltage"].requires_grad, torch.autograd.grad(run.outputs["y"].sum(), wanted)

    model = build()
    as_first_calls(model, call)
    for name in ("x_h.weight", "h_h.weight"):
        model.parameter(name).requires_grad_(False)
    as_first_calls(model, call)
    assert not call(model, 0)[0]
    model.parameter("x_h.weight").data = 2 * model.parameter("x_h.weight").data
    as_first_calls(model, call)


def test_parameters_given_as_plain_tensors(build, draw):
    def call(model, turn):
        given = {name: (1 + turn / 8) * p for name, p in model.named_parameters()}
        return gradients(torch.func.functional_call(model, given, draw()).outputs["y"].square().sum(), model)

    as_first_calls(build(), call)


def test_a_weight_changed_before_the_backward_pass_is_an_error(build, draw):
    model = build()
    for _ in range(5):
        loss = model(draw()).outputs["y"].sum()
        with torch.no_grad():
            model.parameter("x_h.weight").mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_parameters_hook_runs_once_and_only_with_a_gradient(build, draw):
    model, used, unused = build(), [], []
    as_first_calls(model, lambda m, turn: observed(m, draw(turn)))
    model.parameter("x_h.weight").register_hook(used.append)
    model.parameter("out_projection.weight").register_hook(unused.append)
    for turn in range(6):
        model(draw()).state["h.voltage"].sum().backward()
        assert len(used) == turn + 1 and not unused


def test_what_the_backward_pass_does_not_need_may_change(build, draw):
    def call(model, turn):
        state = model(draw()).state.detach()
        loss = model(draw(turn), state).state["h.voltage"].sum()
        state["h.voltage"].zero_()
        with torch.no_grad():
            model.parameter("out_projection.weight").add_(0)
        return gradients(loss, model)

    as_first_calls(build(), call)


def test_no_result_depends_on_another(build, draw):
    model = build()
    for _ in range(5):
        run = model(draw(), count="h")
        assert torch.autograd.grad(run.outputs["y"].sum(), run.counts["h"], allow_unused=True) == (None,)


def test_batched_gradients_of_a_readout(build, draw, device):
    def call(model, turn):
        y, weight = model(draw(turn)).outputs["y"], model.parameter("out_projection.weight")
        return torch.autograd.grad(y, weight, torch.eye(6, device=device).view(6, 2, 3), is_grads_batched=True)

    model = build()
    for name in ("x_h.weight", "h_h.weight"):
        model.parameter(name).requires_grad_(False)
    as_first_calls(model, call)


def test_shapes_that_take_turns_keep_few_captures(build, draw, monkeypatch):
    made, record = [], Capture.__init__
    monkeypatch.setattr(Capture, "__init__", lambda new, *args: made.append(weakref.ref(new)) or record(new, *args))
    model = build()
    with torch.no_grad():
        model.parameter("x_h.weight").mul_(4)
    losses = [model(draw(0, 5 + turn % 4)).outputs["y"].sum() for turn in range(120)]
    assert len(made) < 10 and sum(ref() is not None for ref in made) == 3
    assert_same([gradients(loss, model) for loss in losses[8:12]], [gradients(loss, model) for loss in losses[:4]])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_modes_in_any_order(mode, build, draw):
    model = build()
    expected = copy.deepcopy(model)(draw()).outputs["y"].detach()
    for now in [mode] * 4 + [torch.inference_mode, torch.no_grad, torch.enable_grad] * 4:
        with now():
            y = model(draw()).outputs["y"]
        assert torch.equal(y, expected) and y.requires_grad == (now is torch.enable_grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_autocast(reentrant, build, draw, device):
    def call(model, turn):
        x = draw(turn)["x"].float().requires_grad_()
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            kept = checkpoint(lambda x: model({"x": x}).outputs["y"], x, use_reentrant=reentrant)
            plain = model({"x": x}).outputs["y"]
        kept.sum().backward()
        plain.square().sum().backward()
        return kept, plain, [p.grad for p in model.parameters()]

    as_first_calls(build(), call)


def test_results_are_the_callers_own(build, draw):
    model = build()
    with torch.no_grad():
        runs = [model(draw()) for _ in range(5)]
        runs[3].outputs["y"].zero_()
        model(draw(1))
    assert runs[0].outputs["y"].any()
    assert_same(
        [(run.outputs, dict(run.state.variables)) for run in runs[2::2]],
        [(runs[0].outputs, runs[0].state.variables)] * 2,
    )


def test_captures_go_with_their_model_at_once(build, draw):
    model = build()
    for _ in range(5):
        model(draw()).outputs["y"].sum().backward()
    held = weakref.ref(model.parameter("x_h.weight").untyped_storage())
    gc.collect()
    gc.disable()
    try:
        del model
        assert held() is None
    finally:
        gc.enable()


def test_a_repeated_call_still_checks_what_differs(build, draw):
    model, inputs = build(), draw()
    state = model(inputs).state.detach()
    other = build(layer(size=9))(inputs).state
    faults = [
        ({"y": inputs["x"]}, state, {}, "expected the inputs"),
        ({"x": inputs["x"].double()}, state, {}, "float64"),
        ({"x": inputs["x"].cpu().numpy()}, state, {}, "expected a torch tensor"),
        (inputs, dataclasses.replace(state, signature=other.signature), {}, "another network"),
        (inputs, dict(state.variables), {}, "earlier run's .state"),
        (inputs, state, {"steps": 5}, "expected 5 steps"),
        (inputs, state, {"seed": "one"}, "seed"),
        (inputs, state, {"record": "all"}, "record"),
    ]
    for given, past, options, message in faults:
        for _ in range(4):
            model(inputs, state)
        with pytest.raises(snn.SnnError, match=message):
            model(given, past, **options)


def test_a_repeated_call_follows_its_options_and_its_state(build, draw):
    options = [{}, {"record": "full"}, {"count": "h"}, {"interventions": [snn.ScaleProjection("x_h", 0.5)]}]

    def walk(model):
        state, found = None, []
        for step in range(16):
            run = model(draw(step, steps=3), state, **options[step // 4])
            state = run.state.detach()
            found += run.outputs, run.recordings, run.counts, dict(state.variables), state.completed_steps
        return found

    model = build()
    with torch.no_grad():
        expected = walk(lambda *args, **kwargs: copy.deepcopy(model)(*args, **kwargs))
        assert_same(walk(model), expected)


def test_inputs_in_another_order_keep_their_names_after_one_tensor_served_for_both(build, device):
    net = snn.Network("two", dt=1 * snn.ms)
    cell = net.population("cell", size=1, neuron=snn.LeakyIntegrator())
    for name, weight in (("a", 1.0), ("b", 100.0)):
        x = net.input(name, shape=("time", "batch", 1), signal_type="spikes")
        net.connect(x, cell.excitatory, name=f"{name}_cell", synapse=snn.Delta(), weight=snn.Constant(weight))
    net.output("v", cell.voltage)
    model, zero = build(net), torch.zeros(1, 1, 1, device=device)
    for _ in range(4):
        model({"b": zero, "a": zero})
    assert model({"b": zero, "a": zero + 1}).outputs["v"].item() == 1


def test_an_environment_variable_turns_capture_off(build, draw, repeats, monkeypatch):
    model = build()
    monkeypatch.setenv("SNN_CAPTURE", "0")
    as_first_calls(model, lambda m, turn: observed(m, draw(turn)))
    assert not repeats
    monkeypatch.delenv("SNN_CAPTURE")
    as_first_calls(model, lambda m, turn: observed(m, draw(turn)))
