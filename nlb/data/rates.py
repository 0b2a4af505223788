"""What a model predicts, and the submission that holds it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snn.nlb.data.trials import Data

BATCH_TRIALS = 256
"""How many trials a network predicts at once."""


@dataclass(frozen=True)
class Rates:
    """Expected counts per bin, (trial, bin, neuron), with held-in neurons first."""

    main: np.ndarray
    forward: np.ndarray | None = None
    latents: np.ndarray | None = None


Predictor = Callable[[np.ndarray], Rates]
"""Held-in counts in, rates out. No other part of an evaluation trial is ever passed."""


def submission(predictor: Predictor, data: Data) -> dict[str, dict[str, np.ndarray]]:
    """The official submission for the evaluation trials and, where there are any, the training trials."""
    heldin = data.eval.heldin.shape[2]
    evaluated = predictor(data.eval.heldin)
    windows = {"eval_rates_{}": evaluated.main, "eval_rates_{}_forward": evaluated.forward}
    if data.train is not None:
        windows["train_rates_{}"] = predictor(data.train.heldin).main
    entry: dict[str, np.ndarray] = {}
    for key, rates in windows.items():
        if rates is not None:
            entry |= {key.format("heldin"): rates[..., :heldin], key.format("heldout"): rates[..., heldin:]}
    return {str(data.dataset): entry}
