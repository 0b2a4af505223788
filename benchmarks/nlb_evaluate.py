"""Time and memory of `snn.nlb.evaluate` against nlb_tools, on generated arrays of MC_Maze's size.

Both get the same in-memory mappings. Memory is the peak allocated beyond those inputs, traced in a run of its own.
Needs `pip install --no-deps nlb_tools`.

    python benchmarks/nlb_evaluate.py
"""

import argparse
import time
import tracemalloc

import numpy as np
from nlb_tools.evaluation import evaluate as official

from snn.nlb import evaluate
from snn.nlb.data.files import ragged

BINS, FORWARD, HELDIN, HELDOUT, CONDITIONS, LATENTS = 140, 40, 137, 45, 108, 20


def generate(train: int, evaluated: int) -> tuple[dict, dict]:
    rng = np.random.default_rng(0)
    condition = np.arange(train + evaluated) % CONDITIONS
    paths = 0.1 * rng.standard_normal((CONDITIONS, BINS + FORWARD, LATENTS), np.float32).cumsum(1)
    latents = paths[condition] + 0.2 * rng.standard_normal((len(condition), BINS + FORWARD, LATENTS), np.float32)
    loading = 0.15 * rng.standard_normal((LATENTS, HELDIN + HELDOUT), np.float32)
    rates = 0.02 * np.exp(latents @ loading)
    spikes = rng.poisson(rates[train:]).astype(np.float32)
    behavior = 200 * latents[:, :BINS, :2] + 50 * rng.standard_normal((len(condition), BINS, 2), np.float32)
    target = {
        "eval_spikes_heldout": spikes[:, :BINS, HELDIN:].copy(),
        "train_behavior": behavior[:train],
        "eval_behavior": behavior[train:],
        "psth": 0.02 * np.exp(paths[:, :BINS] @ loading),
        "eval_cond_idx": ragged(np.flatnonzero(condition[train:] == each) for each in range(CONDITIONS)),
    }
    submission = {}
    for name, neurons in (("heldin", slice(HELDIN)), ("heldout", slice(HELDIN, None))):
        target[f"eval_spikes_{name}_forward"] = spikes[:, BINS:, neurons].copy()
        submission[f"train_rates_{name}"] = rates[:train, :BINS, neurons].copy()
        submission[f"eval_rates_{name}"] = rates[train:, :BINS, neurons].copy()
        submission[f"eval_rates_{name}_forward"] = rates[train:, BINS:, neurons].copy()
    return {"mc_maze": target}, {"mc_maze": submission}


def measure(scorer, arguments: tuple[dict, dict]) -> tuple[dict[str, float], float, float]:
    """The scores, the seconds and the peak MiB."""
    start = time.perf_counter()
    scores = scorer(*arguments)[0]["mc_maze_split"]
    seconds = time.perf_counter() - start
    tracemalloc.start()
    scorer(*arguments)
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return scores, seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=int, default=1721, help="training trials")
    parser.add_argument("--eval", type=int, default=574, help="evaluation trials")
    options = parser.parse_args()
    arguments = generate(options.train, options.eval)
    arrays = [array for tree in arguments for array in tree["mc_maze"].values() if isinstance(array, np.ndarray)]
    inputs = sum(array.nbytes for array in arrays) / 2**20
    ours, theirs = measure(evaluate, arguments), measure(official, arguments)
    print(f"{options.train} + {options.eval} trials, {BINS} bins, {HELDIN + HELDOUT} neurons; inputs {inputs:.0f} MiB")
    for name, (_, seconds, peak) in (("snn.nlb", ours), ("nlb_tools", theirs)):
        print(f"{name:<10}{seconds:8.2f} s{peak:8.0f} MiB beyond the inputs")
    share = (inputs + ours[2]) / (inputs + theirs[2])
    print(
        f"{theirs[1] / ours[1]:.1f}x faster, in {ours[2] / theirs[2]:.1%} of the memory ({share:.0%} with the inputs)"
    )
    print(f"largest difference in a score: {max(abs(ours[0][key] - theirs[0][key]) for key in theirs[0]):.1e}")


if __name__ == "__main__":
    main()
