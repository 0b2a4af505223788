"""The systems under test. Only a child process imports one, and NEST's and BrainPy's have no PyTorch.

A simulator's module has `simulate(model, schedule, threads, device) -> Simulated`, and one that trains has
`trainer(layer, device, system) -> Runner`.
"""

from dataclasses import dataclass

from benchmarks.systems import OURS


@dataclass(frozen=True)
class System:
    label: str
    module: str
    packages: tuple[str, ...]
    """The distributions that it needs, whose versions are reported."""
    environment: str | None = None
    """The virtual environment that the Makefile makes for it, if it cannot share ours."""


SYSTEMS = {
    # A row is checked against the first system that ran its workload, so ours is last.
    "brian2": System("Brian2", "brian2_standalone", ("brian2",)),
    "nest": System("NEST", "nest_kernel", ("nest-simulator",), ".venv-nest"),
    "brainpy": System("BrainPy", "brainpy_loop", ("brainpy", "brainstate", "brainevent", "jax"), ".venv-brainpy"),
    "torch-sparse": System("torch.sparse loop", "torch_loops", ("torch",)),
    "torch-masked": System("Masked dense loop", "torch_loops", ("torch",)),
    OURS: System("snnfuse", "ours", ()),
}
