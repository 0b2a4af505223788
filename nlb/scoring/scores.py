"""Scores with their standard errors, as a table, as JSON and in the official structure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snn.nlb.data.datasets import DATASETS, BinnedDataset

FORMAT = 1
CAUTION = "Bits per spike depend on the neurons and their firing rates: do not compare them across datasets."


@dataclass(frozen=True)
class Score:
    value: float
    sem: float = math.nan
    """The standard deviation of the score over resampled evaluation trials."""

    def __str__(self) -> str:
        return f"{self.value:.4f}" + ("" if math.isnan(self.sem) else f" ± {self.sem:.4f}")


@dataclass(frozen=True)
class Report:
    """Scores by group and metric, and notes on what was left out or looks wrong."""

    scores: Mapping[BinnedDataset, Mapping[str, Score]]
    notes: tuple[str, ...] = ()

    def official(self) -> list[dict[str, dict[str, float]]]:
        """The structure that nlb_tools returns, with the three scaling datasets pooled at the end."""
        splits: dict[str, dict[str, float]] = {}
        scaling: dict[str, dict[str, float]] = {"mc_maze_scaling_split": {}, "mc_maze_scaling_20_split": {}}
        for group, scores in self.scores.items():
            if label := group.name in DATASETS and DATASETS[group.name].scaling_label:
                pool = scaling[f"{str(group).replace(group.name, 'mc_maze_scaling')}_split"]
                pool.update({f"{label}{metric}": score.value for metric, score in scores.items()})
            else:
                splits[f"{group}_split"] = {metric: score.value for metric, score in scores.items()}
        return [{name: scores} for name, scores in (splits | scaling).items() if scores]

    def to_json(self) -> dict[str, Any]:
        """Undefined numbers become null."""
        scores = {
            str(group): {
                metric: {name: None if math.isnan(number) else number for name, number in vars(score).items()}
                for metric, score in metrics.items()
            }
            for group, metrics in self.scores.items()
        }
        return {"format": FORMAT, "scores": scores, "notes": [*self.notes, CAUTION]}

    def __str__(self) -> str:
        metrics = list(dict.fromkeys(metric for scores in self.scores.values() for metric in scores))
        rows = [["dataset", *metrics]]
        rows += [[str(group), *(str(scores.get(m, "-")) for m in metrics)] for group, scores in self.scores.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*table, "", *self.notes, "± is the standard error over trials, by bootstrap.", CAUTION])
