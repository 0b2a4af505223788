"""Velocity decoding: the benchmark's cross-validated ridge regression, from one pass over the rates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from snn.errors import SnnError
from snn.nlb.scoring.metrics import Parts, as_trials, mean_r2, unweighted

PENALTIES = np.logspace(-4, 0, 9)
FOLDS = 5
_CHUNK_ROWS = 1024  # A float64 chunk of a few hundred neurons stays in cache.


@dataclass(frozen=True)
class _Moments:
    """The count, mean and centred Gram matrix of rows of [rates, behaviour]."""

    rows: int
    mean: np.ndarray
    gram: np.ndarray

    @classmethod
    def of(cls, parts: Parts, rows: np.ndarray) -> "_Moments":
        # Measuring from the first row avoids cancellation, and leaves a constant column exactly zero.
        origin = next(_chunks(parts, rows[:1]))[0]
        total, gram = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
        for chunk in _chunks(parts, rows):
            chunk -= origin
            total += np.ones(len(chunk)) @ chunk
            gram += chunk.T @ chunk
        return cls(len(rows), origin + total / len(rows), gram - np.outer(total, total) / len(rows))

    @classmethod
    def pooled(cls, blocks: Sequence["_Moments"]) -> "_Moments":
        rows = sum(block.rows for block in blocks)
        mean = blocks[0].mean + np.sum([b.rows * (b.mean - blocks[0].mean) for b in blocks], axis=0) / rows
        return cls(rows, mean, np.sum([b.gram + b.rows * np.outer(b.mean - mean, b.mean - mean) for b in blocks], 0))

    def solve(self, neurons: int, penalty: float) -> "Decoder":
        lhs = self.gram[:neurons, :neurons] + penalty * np.eye(neurons)
        weight = np.linalg.solve(lhs, self.gram[:neurons, neurons:])
        return Decoder(weight, self.mean[neurons:] - self.mean[:neurons] @ weight)

    def r2(self, decoder: "Decoder") -> float:
        neurons, outputs = decoder.weight.shape
        residual = np.vstack([decoder.weight, -np.eye(outputs)])
        error = (residual * (self.gram @ residual)).sum(0) + self.rows * (self.mean @ residual + decoder.bias) ** 2
        return float(mean_r2(error, np.diag(self.gram)[neurons:]))


def _chunks(parts: Parts, rows: np.ndarray) -> Iterator[np.ndarray]:
    """The given flat (trial, bin) rows of the parts, joined as float64, a few at a time."""
    for start in range(0, len(rows), _CHUNK_ROWS):
        index = np.divmod(rows[start : start + _CHUNK_ROWS], parts[0].shape[1])
        yield np.concatenate([part[index] for part in parts], 1, dtype=float)


def _scored_rows(rates: Parts, behavior: np.ndarray, chosen: np.ndarray, split: str, least: int) -> np.ndarray:
    if behavior.shape[:2] != rates[0].shape[:2]:
        raise SnnError(f"{split}_behavior has (trials, bins) {behavior.shape[:2]}, but the rates {rates[0].shape[:2]}")
    scored = chosen[:, None] & ~np.isnan(behavior[..., 0])
    if not np.isfinite(behavior[scored]).all():
        raise SnnError(f"{split}_behavior is not finite in a bin where its first channel is not NaN")
    if scored.sum() < least:
        raise SnnError(f"{split}_behavior: a decoder needs {least} bins that are not NaN or masked, got {scored.sum()}")
    return np.flatnonzero(scored)


@dataclass(frozen=True)
class Decoder:
    """A linear map from one bin's rates to its behaviour."""

    weight: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, rates: Parts, behavior: np.ndarray, chosen: np.ndarray) -> "Decoder":
        """Ridge regression on the `chosen` trials, with the penalty that does best on five contiguous folds."""
        rows = _scored_rows(rates, behavior, chosen, "train", least=2 * FOLDS)
        blocks = [_Moments.of([*rates, behavior], block) for block in np.array_split(rows, FOLDS)]
        everything = _Moments.pooled(blocks)
        if not np.isfinite(everything.gram).all():
            raise SnnError("the train rates are not finite in a bin where train_behavior is")
        neurons = sum(part.shape[2] for part in rates)
        scores = np.zeros(len(PENALTIES))
        for fold, block in enumerate(blocks):
            rest = _Moments.pooled(blocks[:fold] + blocks[fold + 1 :])
            scores += [block.r2(rest.solve(neurons, penalty)) for penalty in PENALTIES]
        return everything.solve(neurons, PENALTIES[scores.argmax()])

    def __call__(self, rates: np.ndarray) -> np.ndarray:
        return rates @ self.weight + self.bias


def _masks(mask: ArrayLike | None, trials: int, split: str) -> np.ndarray:
    columns = np.ones((trials, 1), bool) if mask is None else np.asarray(mask)
    if columns.ndim != 2 or len(columns) != trials or not columns.size or not np.isin(columns, (0, 1)).all():
        raise SnnError(f"{split}_decode_mask: expected booleans shaped ({trials}, decoders), got {columns.shape}")
    return columns.astype(bool).T


@dataclass(frozen=True)
class Decoding:
    """What the fitted decoders make of the evaluation trials."""

    decoded: np.ndarray
    """(trial, bin, channel), from the last decoder that scores each bin; NaN where none does."""
    sums: np.ndarray
    """(4, decoder, trial, channel): scored bins, behaviour, squared behaviour and squared error."""

    @classmethod
    def of(
        cls,
        train_rates: Parts,
        train_behavior: ArrayLike,
        eval_rates: Parts,
        eval_behavior: ArrayLike,
        train_mask: ArrayLike | None = None,
        eval_mask: ArrayLike | None = None,
    ) -> "Decoding":
        known, truth = as_trials(train_behavior, "train_behavior"), as_trials(eval_behavior, "eval_behavior")
        fit_on, score_on = _masks(train_mask, len(known), "train"), _masks(eval_mask, len(truth), "eval")
        for what, train, evaluated in (
            ("neurons in their rates", *(sum(part.shape[2] for part in parts) for parts in (train_rates, eval_rates))),
            ("channels in train_behavior and eval_behavior", known.shape[2], truth.shape[2]),
            ("columns in train_decode_mask and eval_decode_mask", len(fit_on), len(score_on)),
        ):
            if train != evaluated:
                raise SnnError(f"train and eval trials have {train} and {evaluated} {what}")
        decoded, sums = np.full(truth.shape, np.nan), np.zeros((4, len(fit_on), len(truth), truth.shape[2]))
        for column, (fitted, scored) in enumerate(zip(fit_on, score_on, strict=True)):
            decoder = Decoder.fit(train_rates, known, fitted)
            rows = _scored_rows(eval_rates, truth, scored, "eval", least=2)
            index = np.divmod(rows, truth.shape[1])
            decoded[index] = guess = np.concatenate([decoder(chunk) for chunk in _chunks(eval_rates, rows)])
            if not np.isfinite(guess).all():
                raise SnnError("the eval rates are not finite in a bin where eval_behavior is")
            actual = truth[index].astype(float)
            terms = np.ones_like(actual), actual - actual[0], (actual - actual[0]) ** 2, (guess - actual) ** 2
            for total, term in zip(sums[:, column], terms, strict=True):
                np.add.at(total, index[0], term)
        return cls(decoded, sums)

    @property
    def trials(self) -> int:
        return len(self.decoded)

    def score(self, weights: np.ndarray) -> np.ndarray:
        rows, total, squares, error = weights @ self.sums
        scores = mean_r2(error, squares - total**2 / np.maximum(rows, 1))
        return np.where(rows[..., 0] > 0, scores, np.nan).mean(0)


def velocity_r2(
    train_rates: ArrayLike,
    train_behavior: ArrayLike,
    eval_rates: ArrayLike,
    eval_behavior: ArrayLike,
    train_mask: ArrayLike | None = None,
    eval_mask: ArrayLike | None = None,
) -> float:
    """R² of behaviour decoded linearly from the same bin's rates, averaged over channels and decoders.

    Rates and behaviour are (trial, bin, channel); bins whose first behaviour channel is NaN are left out. Each column
    of the boolean (trial, decoder) masks selects the trials of one decoder.
    """
    train, evaluated = [as_trials(train_rates, "train_rates")], [as_trials(eval_rates, "eval_rates")]
    return unweighted(Decoding.of(train, train_behavior, evaluated, eval_behavior, train_mask, eval_mask))
