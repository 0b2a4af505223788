"""snnlab: its graph executor, with eight steps to a compiled block. On a GPU it captures inference by itself."""

import torch
from snnlab import lang
from snnlab.sim.graph.executor import GraphExecutor
from snnlab.sim.graph.plan import plan_graph
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.runner import Runner
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE, Circuit, Ping

BLOCK_STEPS = 8


def _network(workload: Circuit) -> tuple[lang.Network, dict[str, str]]:
    """The network, and the parameter id of each of the workload's weights."""
    dt, ids = workload.dt_ms, {}
    net = lang.Network(workload.name, dt=dt * lang.ms)
    sources = {"x": net.input("x", shape=("time", "batch", workload.inputs), signal_type="spikes", unit="spike")}
    populations = {}
    for name, size, cell in (("E", workload.n_e, workload.e_cell), ("I", workload.n_i, workload.i_cell)):
        neuron = lang.COBA_LIF(
            tau_mem=cell.capacitance / cell.leak * lang.ms,
            capacitance_nf=cell.capacitance,
            leak_us=cell.leak,
            refractory=round(cell.held_steps * dt, 6) * lang.ms,
            voltage_grad_dampen=cell.damping,
        )
        populations[name] = net.population(name, size=size, neuron=neuron)
        sources[name] = populations[name].spikes
    ampa, gaba = lang.AMPA(tau=workload.tau_ampa_ms * lang.ms), lang.GABA(tau=workload.tau_gaba_ms * lang.ms)
    for name in workload.weights.keys() - {"out"}:
        source, target = name.split("_")
        (ids[name],) = net.connect(
            sources[source],
            populations[target].inhibitory if source == "I" else populations[target].excitatory,
            name=name,
            synapse=gaba if source == "I" else ampa,
            connection="feedforward" if source == "x" else "recurrent",
            allow_autapses=source == target,  # the diagonal is zero already, so it need not be masked on each call
        ).parameter_ids
    if isinstance(workload, Ping):
        tau = workload.tau_readout_ms * lang.ms
        readout = lang.MeanVoltage(source=sources["E"], classes=workload.classes, name="out", tau=tau)
        net.output("logits", readout)
        (ids["out"],) = readout.parameters
    else:
        for name in populations:
            net.output(f"{name}_count", lang.reduce(sources[name], operation="sum", over="time", name=f"{name}_sum"))
    return net, ids


def build(workload: Circuit, mode: str, device: str, variant: str) -> Runner:
    net, ids = _network(workload)
    model = GraphExecutor(
        plan_graph(lang.compile(net).graph),
        trainable_parameters=list(ids.values()) if mode == "train" else (),
        surrogate_slope=SLOPE,
        compile_block_steps=BLOCK_STEPS,
        precision="highest",
    ).to(device)
    weights = {name: model.parameter_map()[ids[name]] for name in workload.weights}
    for name, weight in weights.items():
        weight.detach().copy_(torch.from_numpy(workload.weights[name]))
    x = torch.from_numpy(workload.x).to(device).float()
    labels = torch.from_numpy(workload.labels).to(device)

    def loss() -> Tensor:
        outputs = model(
            {"x": x}, diagnostics=False, retain_parameters=False, retain_final_state=False, retain_runtime_state=False
        ).outputs
        if isinstance(workload, Ping):
            return cross_entropy(outputs["logits"], labels)
        return torch.cat([outputs["E_count"], outputs["I_count"]], 1).mean() / workload.seconds

    return TorchRunner(loss, weights, mode, graph=False, note=f"compile_block_steps={BLOCK_STEPS}")
