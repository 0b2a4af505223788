"""`torch.export`, ONNX, `torch.func` and tracing give the results of a plain call, or refuse."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import snn
from tests.core.deploy.cases import frames, mixed, mixed_inputs, stack
from tests.core.networks import layer, reference, spikes


def test_an_exported_model_runs_other_inputs_and_leaves_the_model_whole():
    model = mixed()
    exported = torch.export.export(model, (mixed_inputs(0, steps=4),)).module()(mixed_inputs(1, steps=4))
    expected = model(mixed_inputs(1, steps=4))
    assert expected.recordings["cells"].any()
    assert_close(exported.outputs, expected.outputs)
    assert_close(exported.recordings, expected.recordings)
    assert_close(dict(exported.state), dict(expected.state))


def test_an_exported_stack_refuses_another_length():
    layers = stack()
    program = torch.export.export(layers, (frames(0),)).module()
    expected = layers(frames(1))
    assert expected.any()
    assert_close(program(frames(1)), expected)
    with pytest.raises((RuntimeError, AssertionError), match="5"):
        program(frames(1, steps=7))


class Step(nn.Module):
    def __init__(self, model, layers):
        super().__init__()
        self.model, self.layers = model, layers

    def forward(self, inputs, state, images):
        run = self.model(inputs, state)
        return run.state, run.recordings["cells"], self.layers(images)


def test_onnx_runtime_continues_a_stream(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    step, images = Step(mixed(), stack()).eval(), frames(steps=1)
    with torch.no_grad():
        state = step.model(mixed_inputs()).state
    ticks = [mixed_inputs(seed, steps=1) | {"valid": torch.ones(1, 3)} for seed in range(12)]
    torch.onnx.export(step, (ticks[0], state, images), tmp_path / "step.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "step.onnx")
    names = [x.name for x in session.get_inputs()]
    carried, fired = [x.numpy() for x in (*state.values(), *state.history.values())], 0
    for seed, tick in enumerate(ticks):
        images = 3 * frames(seed, steps=1)
        feed = [*(x.numpy() for x in tick.values()), *carried, images.numpy()]
        *carried, cells, layers = session.run(None, dict(zip(names, feed, strict=True)))
        state, *expected = step(tick, state, images)
        assert_close([torch.tensor(cells), torch.tensor(layers)], expected)
        fired += torch.stack([x.sum() for x in expected])
    assert fired.all()


def test_an_export_does_not_freeze_noise():
    model = snn.Model(snn.compile(layer(snn.LIF(noise_mv=1.0))))
    with pytest.raises(snn.SnnError, match="would freeze"):
        torch.export.export(model, ({"x": spikes(3)},))


def test_an_export_does_not_freeze_the_time_of_a_stimulus():
    net = layer()
    net.inject(net.populations["h"], snn.Step(1 * snn.nA, start=3 * snn.ms), name="pulse")
    model, inputs = reference(net), {"x": spikes(2)}
    with pytest.raises(snn.SnnError, match="would freeze the time"):
        torch.export.export(model, (inputs, model(inputs).state))


def test_a_saved_program_can_leave_the_batch_size_open(tmp_path):
    model = reference(layer(snn.Leaky(0.9), snn.Delta(), weight=0.6))
    shapes = ({"x": {1: torch.export.Dim("batch")}},)
    torch.export.save(torch.export.export(model, ({"x": spikes(2)},), dynamic_shapes=shapes), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    inputs = {"x": spikes(2, batch=5, density=0.5)}
    assert_close(program(inputs).outputs, model(inputs).outputs)


def test_a_hessian_equals_that_of_autograd():
    net = layer(snn.Leaky(0.9), snn.Delta(), constraint=snn.NonNegative())
    net.output("mean", snn.readouts.MeanVoltage(source=net.populations["h"].spikes, classes=2, name="mean"))
    model, x = reference(net), spikes(4, density=0.5)

    def loss(weight):
        outputs = torch.func.functional_call(model, {"x_h:weight": weight}, ({"x": x},)).outputs
        return sum(y.square().sum() for y in outputs.values())

    expected = torch.autograd.functional.hessian(loss, weight := model.weights()["x_h.weight"] + 0.3)
    assert expected.any()
    assert_close(torch.func.hessian(loss)(weight), expected, rtol=1e-4, atol=1e-5)


def test_a_fused_backend_that_was_named_is_not_replaced():
    with pytest.raises(snn.SnnError, match=r"torch\.export.*backend='reference'"):
        torch.export.export(stack("cpu"), (frames(),))
    with pytest.raises(snn.SnnError, match=r"torch\.func.*backend='reference'"):
        torch.vmap(stack("cpu"))(frames()[None])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_tracing_names_what_to_use(backend):
    for module, inputs in (stack(backend), frames()), (mixed(backend=backend), mixed_inputs()):
        with torch.no_grad(), pytest.raises(snn.SnnError, match=r"use torch\.export\.export"):
            torch.jit.trace(module, (inputs,))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_equal_those_of_the_kernels():
    model, inputs = mixed(), mixed_inputs(steps=12)

    def loss(parameters, sample):
        run = torch.func.functional_call(model, parameters, ({name: x[:, None] for name, x in sample.items()},))
        return sum(y.sum() for y in run.outputs.values())

    detached = {name: p.detach() for name, p in model.named_parameters()}
    found = torch.vmap(torch.func.grad(loss), in_dims=(None, 1))(detached, inputs)
    for i in range(3):
        own = dict(model.named_parameters())
        expected = torch.autograd.grad(loss(own, {name: x[:, i] for name, x in inputs.items()}), list(own.values()))
        assert all(gradient.any() for gradient in expected)
        assert_close([found[name][i] for name in own], list(expected), rtol=1e-3, atol=1e-4)


def test_an_ensemble_runs_under_vmap():
    models, inputs = [mixed() for _ in range(2)], mixed_inputs()
    models[1].load_weights({name: 1.1 * value for name, value in models[1].weights().items()})
    run = torch.vmap(lambda *state: torch.func.functional_call(models[0], state, (inputs,)))(
        *torch.func.stack_module_state(models)
    )
    assert_close(run.outputs["last"], torch.stack([model(inputs).outputs["last"] for model in models]))


def test_forward_and_reverse_derivatives_of_a_stack_agree():
    layers, x, direction = stack(), frames(), frames(1)
    (slope,) = torch.autograd.grad(layers(leaf := x.clone().requires_grad_()).sum(), leaf)
    assert slope.any()
    assert_close(torch.func.jacrev(lambda x: layers(x).sum())(x), slope)
    assert_close(torch.func.jvp(lambda x: layers(x).sum(), (x,), (direction,))[1], (slope * direction).sum())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(stack("reference")(forward_ad.make_dual(x, direction))).tangent
    assert_close(tangent.sum(), (slope * direction).sum())


def test_the_manuals_onnx_example_runs(tmp_path, monkeypatch):
    """Its block is marked `py`, so that the manual's own test needs no ONNX."""
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    page = (Path(__file__).parents[3] / "docs" / "deploying.md").read_text()
    first, onnx = (re.search(rf"^```{kind}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1] for kind in ("python", "py"))
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(first + onnx)
    with torch.random.fork_rng(devices=[]):
        assert runpy.run_path("page.py")["total"].any()
