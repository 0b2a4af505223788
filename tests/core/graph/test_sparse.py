"""Rules, sparse matrices and a delay for each connection, as far as the graph: what is drawn, stored and refused."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import sparse, stats

import snn
from snn import Hz, SnnError, ms, mV
from snn.graph import capabilities
from snn.graph.rules import Sides
from snn.inputs import connections
from snn.model.state import signature

RULES = [snn.FixedProbability(0.3), snn.FixedIndegree(60), snn.FixedTotal(12_000)]


def pair(sources=6, targets=5, *, loop=False, port="excitatory", **keywords):
    """a -> b, or a -> a."""
    net = snn.Network("net", dt=0.1 * ms)
    a = net.population("a", size=sources, neuron=snn.LIF())
    b = a if loop else net.population("b", size=targets, neuron=snn.LIF())
    net.connect(a.spikes, getattr(b, port), **{"name": "k", "synapse": snn.Delta()} | keywords)
    return net


def built(*sizes, **keywords):
    """The sources, targets, delays in steps and weights of a projection."""
    model = snn.Model(snn.compile(pair(*sizes, **keywords)))
    found = model.bundle.graph.connections("k")
    steps = (found.delays_ms / 0.1).round().long()
    return found.sources.numpy(), found.targets.numpy(), steps.numpy(), model.parameter("k.weight").detach().numpy()


def is_binomial(counts, n, p):
    """Whether the counts' mean and variance are each within four standard errors of the binomial's."""
    variance, error = n * p * (1 - p), 4 / np.sqrt(len(counts))
    return abs(counts.mean() - n * p) < error * variance**0.5 and abs(counts.var() / variance - 1) < error * 2**0.5


@pytest.mark.parametrize("autapses", [False, True])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_rules_are_sorted_and_have_the_degrees_of_their_laws(rule, autapses):
    sources, targets, _, weights = built(200, loop=True, connectivity=rule, allow_autapses=autapses)
    pairs, pool = sources * 200 + targets, 200 - (not autapses)
    assert weights.shape == pairs.shape and (np.diff(pairs) >= 0).all()
    assert (sources == targets).any() == autapses
    out_degrees, in_degrees = (np.bincount(end, minlength=200) for end in (sources, targets))
    assert len(out_degrees) == len(in_degrees) == 200
    if isinstance(rule, snn.FixedTotal):
        assert len(pairs) == 12_000 and all(is_binomial(d, 12_000, 1 / 200) for d in (in_degrees, out_degrees))
        distinct = 200 * pool * -np.expm1(-12_000 / (200 * pool))
        assert len(np.unique(pairs)) == pytest.approx(distinct, rel=0.015)
    else:
        assert len(np.unique(pairs)) == len(pairs)
        assert is_binomial(out_degrees, pool, 0.3)
        assert (in_degrees == 60).all() if isinstance(rule, snn.FixedIndegree) else is_binomial(in_degrees, pool, 0.3)


@pytest.mark.parametrize("rule", [snn.FixedProbability(0.4), snn.FixedIndegree(2), snn.FixedTotal(7)], ids=repr)
def test_every_pair_is_equally_likely_over_seeds(rule):
    counts = np.zeros((5, 5))
    for seed in range(600):
        rows = rule.rows(Sides(5, 5, True, seed))
        np.add.at(counts, (rows.sources(), rows.targets), 1)
    assert not counts.diagonal().any()
    assert stats.chisquare(counts[~np.eye(5, dtype=bool)]).pvalue > 1e-3


def test_the_extremes_of_each_rule():
    everything = [(i, j) for i in range(4) for j in range(4) if i != j]
    for rule in (snn.FixedProbability(1), snn.FixedIndegree(3)):
        assert list(zip(*built(4, loop=True, connectivity=rule)[:2], strict=True)) == everything
    assert [end.tolist() for end in built(3, 3, connectivity=snn.OneToOne())[:2]] == [[0, 1, 2]] * 2
    rare = built(3000, 10**7, connectivity=snn.FixedProbability(1e-7))[1]
    assert len(rare) == pytest.approx(3000, rel=0.08) and stats.kstest(rare / 1e7, "uniform").pvalue > 1e-3
    assert 0.4 < (rare % 2).mean() < 0.6


@pytest.mark.parametrize(
    "keywords",
    [
        *({"connectivity": rule(0)} for rule in (snn.FixedProbability, snn.FixedIndegree, snn.FixedTotal)),
        {"connectivity": snn.FixedProbability(1e-300), "delay": snn.Uniform(1 * ms, 2 * ms)},
        {"connectivity": snn.Edges([], []), "weight": [], "delay": [] * ms},
        {"weight": sparse.csr_array((6, 5)), "delay": sparse.csr_array((6, 5)) * ms},
    ],
)
def test_a_projection_may_have_no_connections(keywords, tmp_path):
    bundle = snn.load_bundle(snn.compile(pair(port="inhibitory", **keywords)).write(tmp_path / "bundle"))
    model = snn.Model(bundle, backend="reference")
    assert model.parameter("k.weight").shape == (0,) and not len(bundle.graph.connections("k"))
    assert (model({}, steps=3, record=["b.voltage"]).recordings["b.voltage"] == -65).all()


@pytest.mark.parametrize("rule", [snn.FixedProbability(0.1), snn.FixedIndegree(200), snn.FixedTotal(400_000)], ids=repr)
def test_draws_follow_the_seed_and_not_the_thread_count(rule):
    def drawn(threads, seed=0):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            weight, delay = snn.Normal(1 * mV, 1 * mV), snn.Uniform(1 * ms, 2 * ms)
            return built(2000, loop=True, connectivity=rule, weight=weight, delay=delay, seed=seed)
        finally:
            torch.set_num_threads(before)

    assert all(map(np.array_equal, drawn(1), drawn(3)))
    assert not any(map(np.array_equal, drawn(1)[:3], drawn(1, seed=1)[:3]))


def test_rows_are_written_past_two_to_the_31_connections():
    targets, starts = np.empty(2**31 + 100, np.uint16), np.array([0, 50])  # only the pages that are written are mapped
    for offset in (0, 2**31 + 10):
        connections.uniform_rows(1, 1000, 0, 0, 1, starts + offset, targets)
    assert targets[:50].any() and np.array_equal(targets[:50], targets[2**31 + 10 :][:50])


def test_memory_follows_the_connections_at_every_stage(tmp_path):
    def build(cells):
        keywords = {"weight": snn.Normal(1, 0.1), "delay": snn.Normal(1 * ms, 0.3 * ms, low=0 * ms)}
        net = pair(cells, loop=True, connectivity=snn.FixedTotal(400 * cells), **keywords)
        assert "FixedTotal" in repr(net)
        bundle = snn.load_bundle(snn.compile(net).write(tmp_path / "bundle"))
        return snn.Model(bundle), bundle.graph.link("k")

    build(10)  # compiles
    tracemalloc.start()
    build(50_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 7 < peak / 20e6 < 7.5 + 0.06 * torch.get_num_threads()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 20_000


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_scipy_format_gives_its_entries_by_source(form):
    dense = np.random.default_rng(0).integers(1, 9, (6, 4)) * (np.arange(24).reshape(6, 4) % 5 < 2)
    for family in ("array", "matrix"):
        matrix = getattr(sparse, f"{form}_{family}")(dense, **({"blocksize": (2, 2)} if form == "bsr" else {}))
        for weight, factor in ((matrix, 1), (matrix * (0.5 * mV), 0.5), (mV * matrix * 2, 2)):
            sources, targets, _, weights = built(6, 4, weight=weight)
            assert np.array_equal((sources, targets), dense.nonzero())
            assert np.array_equal(weights, factor * dense[dense > 0])


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_pytorch_sparse_tensors_do_too(layout):
    dense = torch.tensor([[0, 2, 0, 0], [3, 0, 0, 4.0]], requires_grad=True)
    weight = getattr(dense, f"to_sparse_{layout}")(*([(2, 2)] if layout == "bsr" else []))
    assert [part.tolist() for part in built(2, 4, weight=weight * mV)] == [[0, 1, 1], [1, 0, 3], [0] * 3, [2, 3, 4]]


def test_repeated_entries_add_and_stored_zeros_stay():
    matrix = sparse.coo_array((np.array([100, 0, 100], np.int8), ([1, 0, 1], [2, 1, 2])), shape=(6, 5))
    sources, targets, _, weights = built(weight=matrix)
    assert (sources.tolist(), targets.tolist(), weights.tolist(), matrix.nnz) == ([0, 1], [1, 2], [0, 200], 3)


def test_edges_keep_their_order_and_are_copied():
    sources = np.array([3, 1, 1, 0])
    edges = snn.Edges(sources, torch.tensor([0, 2, 2, 4]))
    sources[:] = 0
    found = built(connectivity=edges, weight=[1, 2, 3, 4] * mV, delay=[400, 300, 100, 40_000] * snn.us)
    assert [part.tolist() for part in found] == [[3, 1, 1, 0], [0, 2, 2, 4], [4, 3, 1, 400], [1, 2, 3, 4]]


LAYOUTS = {
    "dense": {},
    "masked": {"p": 0.5},
    "rule": {"connectivity": snn.FixedTotal(40)},
    "edges": {"connectivity": snn.Edges([5, 0, 3, 3, 1], [0, 4, 2, 2, 1])},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("columns", [1, 5])
def test_the_link_delivers_each_weight_after_its_own_delay(layout, columns):
    table = np.random.default_rng(columns).integers(2, 9, (6, columns))
    model = snn.Model(snn.compile(pair(delay=table * 0.1 * ms, weight=snn.Normal(0, 1), **LAYOUTS[layout])))
    graph, weight = model.bundle.graph, model.parameter("k.weight").detach()
    found, (shortest, kind) = graph.connections("k"), graph.link("k")
    steps = torch.tensor(np.broadcast_to(table, (6, 5)))[found.sources, found.targets]
    torch.testing.assert_close(found.delays_ms, steps.double() * 0.1)
    assert (shortest, shortest + kind.spread) == (steps.min(), steps.max())
    values = weight if weight.ndim == 1 else weight[found.sources, found.targets]
    taps = torch.zeros(kind.spread + 1, 6, 5).index_put((steps - shortest, found.sources, found.targets), values, True)
    impulses = torch.eye(6 * len(taps)).view(-1, len(taps), 6)
    torch.testing.assert_close(kind.product(impulses, kind.prepare(weight)), taps.flatten(0, 1))


def test_a_sparse_matrix_gives_delays_too():
    matrix = sparse.csr_array(np.array([[0, 2, 0], [3, 0, 4]]))
    assert built(2, 3, weight=matrix, delay=matrix.tocsc() * ms)[2].tolist() == [20, 30, 40]
    assert built(2, 3, delay=matrix * ms)[2].tolist() == [0, 20, 0, 30, 0, 40]


def test_each_delay_on_a_cycle_is_at_least_one_step_and_the_report_says_so():
    keywords = {"connectivity": snn.Edges([0, 1, 2], [1, 2, 0]), "delay": [0, 0.04, 0.25] * ms}
    assert built(**keywords)[2].tolist() == [0, 0, 3] and built(loop=True, **keywords)[2].tolist() == [1, 1, 3]
    moved = snn.compile(pair(loop=True, **keywords)).diagnostics
    assert moved == ("delay of k: [0 .. 0.25] ms runs as [0.1 .. 0.3] ms",)


def test_equal_delays_keep_the_dense_product():
    steps, kind = snn.compile(pair(delay=np.full((6, 5), 0.3) * ms)).graph.link("k")
    assert (steps, type(kind)) == (3, snn.kernels.Dense)


def test_drawn_weights_and_delays_follow_their_laws_independently():
    weight, delay = snn.Normal(87.8 * snn.pA, 8.78 * snn.pA), snn.Normal(1.5 * ms, 750 * snn.us, low=0.1 * ms)
    keywords = {"connectivity": snn.FixedTotal(100_000), "synapse": snn.ExponentialCurrent()}
    _, targets, steps, weights = built(100, 100, weight=weight, delay=delay, **keywords)
    assert stats.kstest(weights, "norm", (0.0878, 0.00878)).pvalue > 1e-3
    below = stats.norm(1.5, 0.75).cdf(np.arange(1, 36) * 0.1 + 0.05)
    expected = np.diff([0, *below, 1]) * 100_000
    assert stats.chisquare(np.bincount(steps.clip(max=36))[1:], expected).pvalue > 1e-3
    assert np.abs(np.corrcoef([targets, steps, weights]) - np.eye(3)).max() < 0.015
    uniform = built(100, 100, weight=snn.Uniform(1 * snn.nA, 3000 * snn.pA), **keywords)[3]
    assert stats.kstest(uniform, "uniform", (1, 2)).pvalue > 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_initialisers_without_units_are_divided_by_the_fan_in(layout):
    for weight in (0.5, np.float32(0.5), 0.5 * mV, snn.Constant(0.5 * mV), snn.Normal(9 * mV, 0, high=0.5 * mV)):
        assert set(built(weight=weight, **LAYOUTS[layout])[3].flat) - {0} == {0.5}
    sources, targets, _, weights = built(weight=snn.Constant(3), **LAYOUTS[layout])
    sums = np.bincount(targets, weights if weights.ndim == 1 else weights[sources, targets])
    np.testing.assert_allclose(sums[targets], 3, rtol=1e-6)


def test_initial_zeros_of_sparse_weights_keep_the_mean():
    weight = snn.LowerClampedNormal(2 * mV, 0.1 * mV, initial_zero_fraction=0.75)
    weights = built(connectivity=snn.FixedTotal(20_000), weight=weight)[3]
    assert (weights.mean(), (weights > 0).mean()) == pytest.approx((2, 0.25), rel=0.04)


def test_a_negative_number_on_an_inhibitory_port_is_kept():
    assert (built(port="inhibitory", weight=-2 * mV)[3] == -2).all()


def test_links_are_made_once_and_left_out_of_copies():
    model = snn.Model(snn.compile(pair(300, 300, connectivity=snn.FixedTotal(90_000), delay=snn.Uniform(0 * ms, ms))))
    graph, size = model.bundle.graph, len(pickle.dumps(model))
    kind = graph.link("k")[1]
    assert graph.link("k")[1] is kind and len(pickle.dumps(model)) < size + 1000 < 5 * 90_000
    again = copy.deepcopy(model).bundle.graph.link("k")[1]
    assert np.array_equal(again.targets, kind.targets) and np.array_equal(again.delays, kind.delays)


def test_a_state_belongs_to_its_delays():
    delay, rule = snn.Uniform(1 * ms, 2 * ms), snn.FixedTotal(9)
    choices = [
        *({"delay": 1 * ms}, {"delay": delay}, {"delay": delay, "seed": 1}, {"delay": snn.Uniform(1 * ms, 3 * ms)}),
        *({"delay": np.linspace(1, 2, 9)[::way] * ms} for way in (1, -1)),
    ]
    found = [signature(snn.compile(pair(connectivity=rule, **keywords)).graph) for keywords in choices]
    assert len(set(found)) == len(choices)
    assert found[1] == signature(snn.compile(pair(connectivity=rule, delay=delay, weight=3)).graph)


@pytest.mark.parametrize("feature", ["connectivity:sparse", "delay:per_connection", "source:poisson", "constant:drawn"])
def test_a_release_without_a_feature_says_to_upgrade(feature, tmp_path, monkeypatch):
    net = pair(connectivity=snn.FixedTotal(9), delay=snn.Uniform(1 * ms, 2 * ms))
    c = net.population("c", size=2, neuron=snn.LIF(bias_na=snn.Normal(0, 1)))
    net.poisson(c.excitatory, name="background", sources=10, rate=5 * Hz, synapse=snn.Delta())
    snn.compile(net).write(tmp_path / "bundle")
    monkeypatch.setattr(capabilities, "_FIXED", capabilities._FIXED - {feature})
    with pytest.raises(SnnError, match=f"{feature}.*upgrade"):
        snn.load_bundle(tmp_path / "bundle")


EDGES = snn.Edges([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"connectivity": snn.Edges([0, 6], [0, 0])}, "connection 1 has the source 6, out of the range 0 to 5"),
        ({"connectivity": snn.Edges([0], [-1])}, "connection 0 has the target -1"),
        ({"connectivity": snn.FixedIndegree(7)}, "in-degree of 7 is above the number of sources, 6"),
        ({"connectivity": snn.FixedIndegree(6), "loop": True}, "sources, 5.*allow_autapses"),
        ({"connectivity": snn.FixedTotal(1), "loop": True, "sources": 1}, "allow_autapses"),
        ({"connectivity": EDGES, "loop": True}, "such as cell 1.*allow_autapses"),
        ({"weight": sparse.eye(6), "loop": True}, "6 of the given.*allow_autapses"),
        ({"connectivity": snn.OneToOne(), "loop": True}, "allow_autapses"),
        ({"connectivity": snn.OneToOne()}, "equal sizes, got 6 and 5"),
        ({"connectivity": snn.FixedTotal(10**12)}, "past the limit"),
        ({"connectivity": snn.FixedProbability(0.5), "sources": 10**7, "loop": True}, "past the limit"),
        ({"connectivity": snn.OneToOne}, "expected a connectivity"),
        ({"connectivity": EDGES, "p": 0.5}, "only one of"),
        ({"connectivity": EDGES, "weight": sparse.eye(6, 5)}, "leave out connectivity="),
        ({"connectivity": EDGES, "weight": [1, 2, 3]}, r"expected shape \(2,\)"),
        ({"connectivity": EDGES, "weight": snn.LowerClampedNormal(1, 1, zeroing="exact_k")}, "exact_k"),
        ({"weight": sparse.eye(5, 6)}, "transpose"),
        ({"weight": sparse.eye(6, 5) * np.nan}, "finite"),
        ({"weight": sparse.eye(6, 5) * 1j}, "real numbers"),
        ({"weight": sparse.eye(6, 5) * ms}, "expected a voltage"),
        ({"weight": snn.Normal(1 * snn.nA, 1 * snn.nA)}, "expected a voltage"),
        ({"weight": float("nan")}, "finite"),
        ({"weight": 1e300}, "finite float32"),
        ({"weight": True}, "expected a number"),
        ({"weight": -1, "constraint": snn.NonNegative()}, "outside its constraint"),
        ({"connectivity": EDGES, "delay": [1, 2, 3] * ms}, r"\(2,\) as \[connection\].*got \(3,\)"),
        ({"connectivity": EDGES, "delay": [1, -2] * ms}, "non-negative"),
        ({"connectivity": EDGES, "delay": [1, 1e300] * ms}, "at most"),
        ({"connectivity": EDGES, "delay": [1, 2]}, "expected a time"),
        ({"delay": np.ones(6) * ms}, r"\(6, 1\) as \[source, 1\]"),
        ({"delay": sparse.eye(6, 5)}, "with their unit"),
        ({"delay": sparse.coo_array(([1, 1], ([0, 0], [1, 1])), shape=(6, 5)) * ms}, "repeats an entry"),
        ({"delay": snn.Normal(1 * ms, 1 * ms)}, "negative times; clip it"),
        ({"delay": snn.Uniform(1, 2)}, "with their unit"),
        ({"delay": snn.Uniform(1 * mV, 2 * mV)}, "expected a time"),
    ],
)
def test_a_bad_projection_is_refused_by_name(keywords, message):
    with pytest.raises(SnnError, match=f"projection 'k'.*{message}"):
        pair(**keywords)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: snn.Edges([0, 1], [0]), "equal length"),
        (lambda: snn.Edges([0.5], [0]), "whole numbers"),
        (lambda: snn.Edges([2**32], [0]), "out of the range"),
        (lambda: snn.FixedProbability(1.1), "from 0 to 1"),
        (lambda: snn.FixedIndegree(-1), "whole number"),
        (lambda: snn.FixedTotal(1.5), "whole number"),
        (lambda: ([1, np.nan] * ms).to("s"), "finite"),
        (lambda: snn.LIF(tau_mem=[1, np.inf] * ms), r"LIF\(tau_mem=\).*finite"),
        (lambda: snn.Normal(1 * mV, 1), r"Normal\(std=\): expected a voltage"),
        (lambda: snn.Uniform(1 * mV, 2 * ms), r"Uniform\(high=\): expected a voltage"),
        (lambda: snn.Normal(1 * mV, 1 * mV, scaling="fan_in"), "never divided"),
        (lambda: snn.Normal(0, 1, low=2, high=1), "exceeds"),
    ],
)
def test_a_bad_rule_or_law_is_refused(make, message):
    with pytest.raises(SnnError, match=message):
        make()


def test_the_size_limit_covers_all_projections_together(tmp_path, monkeypatch):
    net = pair(connectivity=snn.FixedTotal(10**9))
    a, keywords = net.populations["a"], {"synapse": snn.Delta(), "connectivity": snn.FixedTotal(10**9)}
    with pytest.raises(SnnError, match=r"network 'net', with projection 'more'.*past the limit"):
        net.connect(a.spikes, a.inhibitory, name="more", **keywords)
    with monkeypatch.context() as patch:
        patch.setenv("SNN_MAX_GIB", "20")
        net.connect(a.spikes, a.inhibitory, name="more", **keywords)
        snn.compile(net).write(tmp_path / "bundle")
    with pytest.raises(SnnError, match=r"network 'net'.*past the limit"):
        snn.load_bundle(tmp_path / "bundle")


def test_an_in_degree_with_repeats_draws_each_source_uniformly():
    net = snn.Network("repeats")
    a = net.population("a", size=40, neuron=snn.LIF())
    rule = snn.FixedIndegree(3900, allow_repeats=True)
    net.connect(a.spikes, a.excitatory, name="k", synapse=snn.Delta(), connectivity=rule)
    found = snn.Bundle.from_payload(snn.compile(net).to_payload()).graph.connections("k")
    pairs = np.bincount(found.sources * 40 + found.targets, minlength=1600).reshape(40, 40)
    assert (pairs.sum(0) == 3900).all() and not pairs.diagonal().any()
    assert pairs[~np.eye(40, dtype=bool)].var() == pytest.approx(100 * 38 / 39, rel=0.15)
