"""Profiles of `snn.nn` stacks and of users' own modules."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import snn
from snn.nn import Neurons, OverTime, Recurrent
from snn.profiling import stacks
from tests.core.deploy.cases import frames, stack
from tests.core.networks import layer, reference, spikes


class Whole(nn.Module):
    """Hides that its layers are in a row, so that they are run in one piece."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


class StepByStep(Whole):
    def forward(self, x):
        state = None
        for step in x.split(1):
            _, state = self.layers(step, state=state, return_state=True)


def figures(profile):
    return [*profile.projections.values(), *profile.populations.values(), profile.footprint_bytes]


def test_windows_and_padding_change_no_figure(monkeypatch):
    monkeypatch.setattr(stacks, "WINDOW_VALUES", 3 * 2 * 72)
    layers, x = stack("reference"), frames(steps=25)
    found = snn.profile(layers, x)
    assert list(found.projections) == ["0.0", "3", "4"] and found.projections["4"].accumulates
    assert figures(found) == figures(snn.profile(Whole(layers), x))
    padded = {"inputs": torch.cat([x, frames(1)]), "mask": (torch.arange(30) < 25)[:, None].expand(-1, 2)}
    assert figures(found) == figures(snn.profile(layers, [padded]))


@pytest.mark.parametrize("output", ["spikes", "voltage", ("voltage", "spikes")])
def test_a_loop_counts_the_spikes_that_arrive(output):
    torch.manual_seed(0)
    options = {"connectivity": snn.FixedIndegree(2), "delay": 2 * snn.ms, "backend": "reference"}
    loop, x = Recurrent(5, snn.Leaky(0.9), output=output, **options), torch.rand(12, 3, 5)
    (plain := Recurrent(5, snn.Leaky(0.9), **options)).load_state_dict(loop.state_dict())
    fan_out = loop._first_lowering().graph.connections("connections").sources.bincount(minlength=5)
    expected = (plain(x)[:-2] * fan_out).sum().item() / 3
    assert snn.profile(loop, x).accumulates == snn.profile(StepByStep(loop), x).accumulates == expected != 0


def test_a_mask_that_a_layer_cannot_follow_is_refused():
    with pytest.raises(snn.SnnError, match="leave the mask out"):
        snn.profile(StepByStep(Neurons(snn.Leaky(0.9), backend="reference")), spikes(), mask=torch.ones(30, 2))


def test_a_norm_without_running_statistics_sees_the_whole_run():
    layers = nn.Sequential(OverTime(nn.BatchNorm1d(3, track_running_stats=False)), nn.ReLU())
    ramp = torch.arange(40.0).square()[:, None, None].expand(-1, 2, 3)
    assert snn.profile(layers, ramp).activation_sparsity == (ramp < ramp.mean()).double().mean()


def test_pruned_and_quantised_layers_count_as_they_act_and_stay_as_they_were():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 4), OverTime(nn.BatchNorm1d(4), FakeQuantize()), nn.Dropout(), nn.Linear(4, 5))
    layers[2].eval()
    prune.l1_unstructured(layers[0], "weight", 0.5)
    parametrize.register_parametrization(layers[3], "weight", nn.ReLU())
    before, generator, x = copy.deepcopy(layers.state_dict()), torch.get_rng_state(), spikes()
    found = snn.profile(layers, x)
    assert found.projections["0"].accumulates == (x.float() @ layers[0].weight_mask.T).sum() / 2
    assert found.projections["3"].connections == (layers[3].weight > 0).sum() and not found.populations
    assert [part.training for part in layers] == [True, True, False, True]
    assert_close(layers.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_graph_inside_a_module_is_counted_and_an_unknown_layer_is_named():
    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.core, self.head, self.memory = reference(layer()), nn.Linear(3, 2), nn.GRU(2, 2)
            self.cells = Neurons(snn.LeakyIntegrator(), backend="reference")

        def forward(self, x):
            return self.memory(self.cells(self.head(self.core({"x": x}).outputs["y"])[None]))

    module, x = Hybrid(), spikes(density=0.5)
    found, alone = snn.profile(module, x), snn.profile(module.core, x)
    assert found.projections["core.h_h"] == alone.projections["h_h"]
    assert found.projections["head"].multiply_accumulates == 6
    assert found.not_counted == ("memory",) and "not counted: 'memory'" in str(found)
    assert found.footprint_bytes == sum(p.nbytes for p in module.parameters())
