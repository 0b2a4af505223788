"""The networks of tests/golden, whose spikes, outputs and gradients snnlab 0.28.2 computed."""

import json
from pathlib import Path

import numpy as np
import torch

import snn

FOLDER = Path(__file__).parents[1] / "golden"


def _neuron(cell, dt):
    shared = {
        "capacitance_nf": cell["capacitance_nf"],
        "resting_mv": cell["rest_mv"],
        "threshold_mv": cell["threshold_mv"],
        "reset_mv": cell["reset_mv"],
        "initial_voltage_mv": cell["initial_mv"],
        "refractory": cell["held_steps"] * dt,
        "voltage_grad_dampen": cell["grad_dampen"],
    }
    if cell["model"] == "current_lif":
        return snn.CUBA_LIF(tau_mem=cell["tau_ms"] * snn.ms, **shared)
    return snn.COBA_LIF(leak_us=cell["leak_us"], **shared)


def golden_network(name):
    """The network, its description, its arrays, and the parameter id of each weight in them."""
    case, arrays = json.loads((FOLDER / f"{name}.json").read_text()), dict(np.load(FOLDER / f"{name}.npz"))
    net = snn.Network(name, dt=case["dt_ms"] * snn.ms)
    x = net.input("x", shape=("time", "batch", case["input"]["size"]), signal_type="spikes")
    mask = net.input("mask", shape=("time", "batch"), signal_type="mask") if "input.mask" in arrays else None
    cells = {
        c["name"]: net.population(c["name"], size=c["size"], neuron=_neuron(c, net.dt)) for c in case["populations"]
    }
    ids = {}
    for k in case["projections"]:
        target = cells[k["target"]]
        synapse = snn.AMPA if isinstance(target.neuron, snn.COBA_LIF) else snn.ExponentialCurrent
        ids[k["name"]] = net.connect(
            x if k["source"] == "x" else cells[k["source"]].spikes,
            target.excitatory if k["port"] == "exc" else target.inhibitory,
            name=k["name"],
            synapse=synapse(tau=k["tau_ms"] * snn.ms),
            weight=arrays[f"weight.{k['name']}"],
            delay=k["delay_steps"] * net.dt,
            allow_autapses=not k["zero_diagonal"],
        ).weight
    kinds = {
        "mean_voltage": snn.readouts.MeanVoltage,
        "final": snn.readouts.FinalVoltage,
        "count": snn.readouts.SpikeCount,
        "rate": snn.readouts.SpikeRate,
        "cumulative": snn.readouts.CumulativePotential,
    }
    for r in case["readouts"]:
        owner, port = r["source"].split(".")
        window = {"mask": mask} if "mask" in r else {"duration": r["duration_s"]} if "duration_s" in r else {}
        readout = kinds[r["kind"]](
            source=getattr(cells[owner], port),
            classes=r["classes"],
            name=r["name"],
            weight=arrays[f"weight.{r['name']}"],
            **window,
        )
        net.output(r["name"], readout)
        (ids[r["name"]],) = readout.parameters
    return net, case, arrays, ids


def golden_inputs(arrays, device="cpu"):
    return {key[6:]: torch.tensor(value, device=device) for key, value in arrays.items() if key.startswith("input.")}
