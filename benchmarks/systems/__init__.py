"""The systems under test. Each module has `build(workload, mode, device, variant) -> Runner`.

Nothing heavy is imported here: a system's libraries load only in its own worker process.
"""

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from benchmarks.layers.workloads import Convolutional, Delayed
from benchmarks.runner import Runner
from benchmarks.workloads import Adaptive, Balanced, Lif, Ping, Workload

OURS = "snnfuse"
_UNDER_AUTOCAST = "rlif", "wide", "adaptive", "rlif-boxcar", "wide-boxcar"
_DENSE = Ping, Lif, Adaptive, Balanced


@dataclass(frozen=True)
class System:
    label: str
    module: str
    package: str
    kinds: tuple[type[Workload], ...] = _DENSE
    otherwise: str = "has no script for it"
    """Why it runs no other kind of workload."""
    devices: tuple[str, ...] = ("cpu", "cuda")
    variants_apart: tuple[type[Workload], ...] = (Delayed, Convolutional)
    """The kinds of workload on which each variant is built in a task of its own."""
    any_surrogate: bool = False

    def refusal(self, workload: Workload, device: str) -> str | None:
        if type(workload) not in self.kinds:
            return self.otherwise
        if isinstance(workload, Lif) and workload.is_compact and not self.any_surrogate:
            return "has no script for this surrogate"
        if device not in self.devices:
            return f"does not run on {device}"
        return None if find_spec(self.package) else "not installed"

    def build(self, workload: Workload, mode: str, device: str, variant: str = "") -> Runner:
        return import_module(f"benchmarks.systems.{self.module}").build(workload, mode, device, variant)


_NO_NEURON = "has no such neuron; one written by hand is the PyTorch loop"

SYSTEMS = {
    # The PyTorch loop is first, so that the others are checked against it.
    "pytorch": System("PyTorch loop", "pytorch_loop", "torch", any_surrogate=True),
    OURS: System("snnfuse", "ours", "snn", (*_DENSE, Delayed, Convolutional), any_surrogate=True),
    "dcls": System("DCLS", "dcls_delays", "DCLS", (Delayed,)),
    "fourier": System("PyTorch", "pytorch_fourier", "torch", (Delayed,)),
    "jax": System("JAX scan", "jax_scan", "jax", (*_DENSE, Delayed), variants_apart=(Workload,), any_surrogate=True),
    "spikingjelly": System("SpikingJelly", "spikingjelly_lif", "spikingjelly", (Lif, Convolutional), _NO_NEURON),
    "snntorch": System("snnTorch", "snntorch_leaky", "snntorch", (Lif, Convolutional), _NO_NEURON),
    "brian2": System(
        "Brian2", "brian2_standalone", "brian2", (Balanced,), "has no batches or gradients", ("cpu",), (Workload,)
    ),
    "snnlab": System("snnlab", "snnlab_blocks", "snnlab", (Ping, Balanced), "has no delta synapse"),
}


def systems_for(workloads: Collection[Workload]) -> list[str]:
    """The systems that run any of `workloads`."""
    return [name for name, system in SYSTEMS.items() if any(type(workload) in system.kinds for workload in workloads)]


def _layers_variants(system: str, workload: Delayed | Convolutional, device: str) -> tuple[str, ...]:
    """The rows that a system gets on delays and convolutions."""
    if system == OURS:
        stack, gpu = isinstance(workload, Convolutional), device == "cuda"
        applies = {"": True, "float32": True, "graph": gpu, "layers": stack, "layers, graph": stack and gpu}
        return tuple(variant for variant in applies if applies[variant])
    if isinstance(workload, Convolutional):
        # Given the whole network, the compiler chooses the layout inside it, so one slow compilation is enough.
        both_layouts = (way + layout for way in ("eager", "compiled step") for layout in ("", ", channels-last"))
        return *both_layouts, "compiled network, channels-last"
    return {"dcls": ("",), "fourier": ("FFT", "DFT matrices"), "jax": ("convolution", "FFT", "DFT matrices")}[system]


def variants(system: str, workload: Workload, mode: str, device: str) -> tuple[str, ...]:
    """The rows that a system gets: its default, then other configurations that could be faster or likelier."""
    if isinstance(workload, Delayed | Convolutional):
        return _layers_variants(system, workload, device)
    if system == OURS:
        train, gpu = mode == "train", device == "cuda"
        compact = isinstance(workload, Lif) and workload.is_compact
        applies = {"": True, "float32": workload.density and not compact, "serial": train and gpu, "graph": gpu}
        applies["bfloat16"] = train and not gpu and workload.name in _UNDER_AUTOCAST
        return tuple(variant for variant in applies if applies[variant])
    if system == "jax" and mode == "train" and (device == "cuda" or isinstance(workload, Ping)):
        return "", "remat"  # on a CPU it pays only where a step has many intermediate values
    if system == "brian2":
        return "", "serial"
    if system == "spikingjelly" and device == "cuda":
        # Uncompiled, each step runs its own Triton kernel. Uncaptured, it is called as our default row is.
        return "", "eager" if workload.recurrent else "uncaptured"
    if system != "jax" and device == "cpu" and isinstance(workload, Lif) and workload.batch * workload.sizes[0] < 4096:
        return "", "eager"  # calling compiled code can cost more than so small a step
    return ("",)
