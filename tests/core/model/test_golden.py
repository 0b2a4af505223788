import numpy as np
import pytest
import torch
import torch.nn.functional as F

import snn
from tests.core.golden import golden_inputs, golden_network


def assert_near(actual, expected, what):
    """To 1e-3 of the array's largest value."""
    assert actual.shape == expected.shape, what
    assert np.abs(actual.detach().cpu().numpy() - expected).max() <= 1e-3 * np.abs(expected).max(), what


@pytest.mark.parametrize("name", ["delays", "ping", "readouts"])
def test_golden_spikes_voltages_outputs_and_gradients_are_reproduced(name, backend, device):
    net, case, golden, ids = golden_network(name)
    model = snn.Model(snn.compile(net), backend=backend, surrogate=snn.FastSigmoid(slope=case["surrogate_slope"]))
    cells = [cell["name"] for cell in case["populations"]]
    record = [f"{cell}.{port}" for cell in cells for port in ("spikes", "voltage")]
    run = model.to(device)(golden_inputs(golden, device), record=record)

    assert model.backend == backend
    for cell in cells:
        assert np.array_equal(run.recordings[f"{cell}.spikes"].detach().cpu(), golden[f"spikes.{cell}"])
        assert_near(run.recordings[f"{cell}.voltage"], golden[f"voltage.{cell}"], cell)
    for k in case["projections"]:
        assert_near(run.state[net.projections[k["name"]].signal.id], golden[f"final_synapse.{k['name']}"], k["name"])
    labels = torch.tensor(golden["labels"], device=device)
    for readout, output in run.outputs.items():
        assert_near(output, golden[f"output.{readout}"], readout)
        loss = F.cross_entropy(output.flatten(0, -2), labels.repeat(output[..., 0].numel() // len(labels)))
        assert_near(loss, golden[f"loss.{readout}"], readout)
        grads = torch.autograd.grad(
            loss, [model.parameter(i) for i in ids.values()], retain_graph=True, allow_unused=True
        )
        for weight, grad in zip(ids, grads, strict=True):
            key = f"grad.{readout}.{weight}"
            if key in golden:
                assert_near(grad, golden[key], key)
            else:
                assert grad is None or not grad.any(), key


def test_the_ping_component_is_the_golden_circuit():
    _, _, golden, _ = golden_network("ping")
    net = snn.Network("ping")
    x = net.input("x", shape=("time", "batch", 24), signal_type="spikes")
    weights = {k: golden[f"weight.cell_{w}"] for k, w in {"w_in": "input", "w_ei": "E_to_I", "w_ie": "I_to_E"}.items()}
    cell = snn.components.ping(net, name="cell", n_e=24, n_i=6, source=x, **weights)
    net.expose(cell.E.spikes, cell.I.spikes)
    with torch.no_grad():
        run = snn.Model(snn.compile(net), backend="reference")(golden_inputs(golden))
    assert np.array_equal(run.recordings["cell_E_spikes"], golden["spikes.cell_E"])
    assert np.array_equal(run.recordings["cell_I_spikes"], golden["spikes.cell_I"])
