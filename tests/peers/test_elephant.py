"""Spike train statistics against Elephant, which reads the trains through the export to Neo."""

import numpy as np
import pytest

from tests.core.execution.support import spike_times_of

statistics = pytest.importorskip("elephant.statistics")

import quantities as pq  # noqa: E402
from elephant.conversion import BinnedSpikeTrain  # noqa: E402
from elephant.spike_train_correlation import correlation_coefficient  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")


@pytest.mark.parametrize(
    "seed, dt_ms, first_step, bin_steps", [(0, 0.1, 0, 3), (1, 0.1, 12_347, 7), (2, 0.25, 3, 1), (3, 1.0, 0, 50)]
)
def test_every_statistic_is_elephants(seed, dt_ms, first_step, bin_steps):
    """The cells share a varying rate, some fire twice in a step, and most cases end with part of a bin."""
    random = np.random.default_rng(seed)
    rates = random.gamma(0.5, 0.3, (403, 3, 1)) * random.uniform(0.3, 1, 5)
    spikes, bin_ms = spike_times_of(random.poisson(rates), dt_ms, first_step), bin_steps * dt_ms
    samples = [list(segment.spiketrains) for segment in spikes.to_neo().segments]
    binned = [BinnedSpikeTrain(trains, bin_size=bin_ms * pq.ms) for trains in samples]

    def check(ours, theirs):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)

    check(spikes.rates_hz(), [[float(statistics.mean_firing_rate(x).rescale("Hz")) for x in row] for row in samples])
    check(spikes.cv_isi(), [[statistics.cv(statistics.isi(x).magnitude) for x in row] for row in samples])
    check(spikes.fano_factor(), [statistics.fanofactor(list(trials)) for trials in zip(*samples, strict=True)])
    check(spikes.fano_factor(bin_ms), [x.to_array().var(1) / x.to_array().mean(1) for x in binned])
    histogram = statistics.time_histogram([x for row in samples for x in row], bin_ms * pq.ms, output="rate")
    check(spikes.psth(bin_ms).rates_hz, histogram.rescale("Hz").magnitude[:, 0])
    check(spikes.psth(bin_ms).times_ms, histogram.times.rescale("ms").magnitude)
    matrices = np.array([correlation_coefficient(x) for x in binned])
    check(spikes.correlation(bin_ms), matrices)
    check(spikes.correlation(bin_ms, pairs=[(4, 0), (1, 2)]), matrices[:, [4, 1], [0, 2]])
