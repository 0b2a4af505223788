"""The recipes of docs/coming-from.md, read from the page so that the tests run what a reader copies."""

import re
from functools import cache
from pathlib import Path

import torch

import snn
from tests.test_docs import code

PAGE = Path(__file__).parents[2] / "docs" / "coming-from.md"
STEPS, BATCH, INPUTS, CELLS = 60, 3, 12, 8
VALUES = {"alpha": 0.6, "beta": 0.85, "tau": 3.0, "theta": 0.7, "a": 3.0, "n": CELLS}


def table(*heading):
    """The rows, as lists of cells, of the table whose first columns have these headings."""
    for block in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(encoding="utf-8"), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in block.splitlines())
        if tuple(header[: len(heading)]) == heading:
            return rows
    raise LookupError(f"{PAGE} has no table headed {heading}")


def quoted(cell):
    """The first piece of code in a table's cell."""
    return re.search("`(.*?)`", cell)[1]


@cache
def definitions():
    """What the page's Python blocks define."""
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec(code(PAGE), names)
    return names


def evaluate(expression, library=snn, **values):
    """An expression from the page, whose names come from `values`, `VALUES`, the page's code or `library`."""
    known = (definitions() if library is snn else {}) | VALUES | values
    names = compile(expression, str(PAGE), "eval").co_names
    return eval(expression, {name: getattr(library, name) for name in names if hasattr(library, name)} | known)


def keywords(cell, **values):
    """A cell such as `weight=Zeros()`, as a dict."""
    return evaluate(f"dict({quoted(cell)})", **values)


def spike_trains(width=INPUTS):
    return (torch.rand(STEPS, BATCH, width, generator=torch.Generator().manual_seed(1)) < 0.3).float()


def seeded(build):
    """What `build` returns under a fixed seed, leaving the global generator as it was."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def layer(neuron, synapse, weight, loop=None, surrogate=None, backend="reference", bias=None):
    """A model of one population, whose output `y` is its spikes. Its projections are `fc` and `loop`."""
    net = snn.Network("layer", dt=definitions()["dt"])
    x = net.input("x", shape=("time", "batch", len(weight)), signal_type="spikes")
    h = net.population("h", size=weight.shape[1], neuron=neuron)
    net.connect(x, h.excitatory, name="fc", synapse=synapse, weight=weight, bias=bias)
    if loop is not None:
        net.connect(h.spikes, h.excitatory, name="loop", synapse=synapse, weight=loop, allow_autapses=True)
    net.output("y", h.spikes)
    return snn.Model(snn.compile(net), surrogate=surrogate, backend=backend)


def assert_same_spikes(ours, theirs):
    """Also backpropagates one loss through each, so that the caller can compare gradients."""
    assert 30 < theirs.count_nonzero() < 0.8 * theirs.numel()
    assert torch.equal(ours, theirs)
    for spikes in (ours, theirs):
        (spikes * torch.randn(spikes.shape, generator=torch.Generator().manual_seed(2))).sum().backward()


def assert_same_gradient(ours, theirs):
    assert theirs.any()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
