"""A NaN or an infinity never ends in a finite result, and a run that is too large is refused before it starts."""

import pytest
import torch

import snn
from snn import Learnable, ms
from tests.core.networks import layer, spikes, start


class Forgiving(snn.Neuron):
    """Its comparison turns NaN into zero."""

    def step(self, state, drive, c, spike):
        v = 0.9 * state.voltage + drive.jump
        fired = spike(v - 1)
        return {"voltage": torch.where(v < 1, v, 0.0), "spikes": fired}


def results(model, x, state=None):
    run = model({"x": x}, state, record="h.spikes", count="h")
    by_sample = [run.outputs["y"], run.counts["h"], run.recordings["h.spikes"].transpose(0, 1).flatten(1)]
    return torch.cat(by_sample, 1), run.state


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("cell", [snn.LIF(refractory=20 * ms, bias_na=50), Forgiving()], ids=["refractory", "custom"])
def test_a_bad_input_spoils_its_own_sample_for_good(cell, value, backend, device):
    model = snn.Model(snn.compile(layer(cell, snn.Delta())), backend=backend).to(device)
    clean = spikes(6).float().to(device)
    x = clean.clone()
    x[3, 0, 2] = value
    found, state = results(model, x)
    assert found[0].isnan().all() and torch.equal(found[1], results(model, clean)[0][1])
    assert results(model, clean, state)[0][0].isnan().all()


@pytest.mark.parametrize("name", ["x_h.weight", "h_h.weight", "out_projection.weight", "h.threshold_mv"])
def test_a_nan_parameter_shows_even_if_no_spike_reads_it(name, backend, device):
    model = snn.Model(snn.compile(layer(snn.LIF(threshold_mv=Learnable(-50.0)))), backend=backend).to(device)
    silence = torch.zeros(2, 2, 6, dtype=torch.bool, device=device)
    for _ in range(3 if backend == "cpu" else 1):  # far enough for the next call to be captured
        assert results(model, silence)[0].isfinite().all()
    model.parameter(name).data.view(-1)[1] = torch.nan
    assert results(model, silence)[0].isnan().all()


def test_a_mask_with_nan_is_refused():
    model = snn.Model(snn.compile(layer()))
    with pytest.raises(snn.SnnError, match=r"count_mask.*NaN"):
        model({"x": spikes()}, count="h", count_mask=torch.full((30, 2), torch.nan))


def delayed(width, size):
    net, x = start(width)
    h = net.population("h", size=size, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="slow", synapse=snn.Delta(), delay=1000 * snn.s)
    return snn.compile(net)


def test_delay_histories_count_towards_the_size_limit():
    bundle, x = delayed(1000, 1), torch.zeros(2, 64, 1000, dtype=torch.bool)
    for run in (
        lambda: snn.Model(bundle)({"x": x}),
        lambda: snn.simulate(snn.ExecutionSpec(bundle=bundle, inputs={"x": x})),
    ):
        with pytest.raises(snn.SnnError, match=r"'slow' has a delay of 1,000,000 steps.*64 samples.*238\.4 GiB"):
            run()
    with pytest.raises(snn.SnnError, match=r"delayed gradients.*'slow'"):
        snn.Model(delayed(1, 1000))({"x": x[..., :1]})


def test_a_model_refuses_recordings_and_lengths_past_the_limits():
    model, silence = snn.Model(snn.compile(layer(size=1000))), torch.zeros((), dtype=torch.bool)
    with pytest.raises(snn.SnnError, match=r"recordings \['h\.voltage'\].*SNN_MAX_GIB"):
        model({"x": silence.expand(10**6, 64, 6)}, record="h.voltage")
    with pytest.raises(snn.SnnError, match="past the limit of 100,000,000"):
        model({"x": silence.expand(10**9, 1, 6)})
