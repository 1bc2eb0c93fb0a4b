"""A classifier's results by class, as counts that add up over batches and devices.

Beside the confusion matrix, each class has two histograms of its log odds: among its own samples, and among all
others. The area under the ROC curve follows from those.
"""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from tierfed.schema import Schema
from tierfed.scoring.score import Score
from tierfed.util.arrays import Array, Mask

MOST_CLASSES = 100
MOST_BINS_SENT = 256


def is_scored_by_class(schema: Schema) -> bool:
    """Say whether the task has classes or labels, and few enough of them to count the results of each."""
    if schema.task == "multi-label":
        return schema.outputs <= MOST_CLASSES
    return schema.task == "classification" and 2 <= schema.outputs <= MOST_CLASSES


def fine_bins(classes: int) -> int:
    """Return the number of bins for counts that stay on one machine."""
    return 2048 if classes <= 16 else 256


def bins_to_send(classes: int) -> int:
    """Return the number of bins for counts that a device uploads. It is a power of two."""
    return min(MOST_BINS_SENT, max(16, 1 << (1024 // classes).bit_length() - 1))


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """A classifier's confusion matrix, and the histograms from which its AUC follows."""

    confusion: Array
    """`[classes, classes]`, with a row for each true class."""
    odds: Array
    """`[classes, 2, bins]`: each class's histogram among its own samples, and then among the others."""

    @staticmethod
    def of(logits: Array, labels: Array, bins: int) -> "ClassCounts":
        """Count one batch's results, with so many bins in each histogram."""
        classes = logits.shape[1]
        pairs = labels * classes + logits.argmax(axis=1)
        confusion = np.bincount(pairs, minlength=classes**2).reshape(classes, classes)

        is_own = labels[:, None] == np.arange(classes)
        return ClassCounts(confusion, histograms(_log_odds(logits.astype(np.float64)), is_own, bins))

    @staticmethod
    def from_rows(rows: Array) -> "ClassCounts":
        """Read the table that `rows` makes."""
        classes = len(rows)
        counts = rows.astype(np.int64)
        return ClassCounts(counts[:, :classes], counts[:, classes:].reshape(classes, 2, -1))

    @property
    def bins(self) -> int:
        return int(self.odds.shape[2])

    def rows(self) -> Array:
        """Return one row for each class: its row of the confusion matrix, and then its two histograms."""
        return np.concatenate([self.confusion, self.odds.reshape(len(self.odds), -1)], axis=1)

    def coarsened(self, bins: int) -> "ClassCounts":
        """Merge neighbouring bins until there are no more than so many."""
        bins = min(bins, self.bins)
        return ClassCounts(self.confusion, self.odds.reshape(len(self.odds), 2, bins, -1).sum(axis=3))

    def scaled(self, factor: float) -> "ClassCounts":
        """Return the counts that this share of the same samples would give."""
        confusion = np.rint(self.confusion * factor).astype(np.int64)
        return ClassCounts(confusion, self.odds * factor)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        odds = self.coarsened(other.bins).odds + other.coarsened(self.bins).odds
        return ClassCounts(self.confusion + other.confusion, odds)

    def added_to(self, score: Score) -> Score:
        """Return the score with every figure that these counts give."""
        return replace(with_confusion(score, self.confusion), auc=self.mean_area())

    def mean_area(self) -> float | None:
        """Return the mean AUC of the classes that some samples have, and some lack."""
        areas = [area_under_curve(own, others) for own, others in self.odds if own.any() and others.any()]
        return fmean(areas) if areas else None


def histograms(log_odds: Array, is_own: Mask, bins: int) -> Array:
    """Count each class's log odds among its own samples, and among the others. Half the bins lie below zero."""
    classes = log_odds.shape[1]
    squashed = log_odds / (1 + np.abs(log_odds))
    places = np.minimum(((squashed + 1) * bins / 2).astype(np.int64), bins - 1)
    cells = (np.arange(classes) * 2 + np.where(is_own, 0, 1)) * bins + places
    return np.bincount(cells.ravel(), minlength=classes * 2 * bins).reshape(classes, 2, bins)


def with_confusion(score: Score, confusion: Array) -> Score:
    """Return the score with the figures that follow from a confusion matrix."""
    if not confusion.any():
        return score
    recall: list[float | None] = []
    precision: list[float | None] = []
    f1 = []
    margins = np.stack([confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)], axis=1)
    for right, labelled, answered in margins.tolist():
        recall.append(right / labelled if labelled else None)
        precision.append(right / max(answered, 1) if labelled or answered else None)
        if labelled or answered:
            f1.append(2 * right / (labelled + answered))
    return replace(
        score,
        balanced_accuracy=fmean(value for value in recall if value is not None),
        f1=fmean(f1),
        baseline=float(confusion.sum(axis=1).max() / confusion.sum()),
        recall=tuple(recall),
        precision=tuple(precision),
        confusion=tuple(map(tuple, confusion.tolist())),
    )


def area_under_curve(positives: Array, negatives: Array) -> float:
    """Return the chance that a positive lies in a higher bin than a negative. A shared bin counts half."""
    below = np.cumsum(negatives, dtype=np.float64) - negatives / 2
    return float(positives @ below / positives.sum() / negatives.sum())


def _log_odds(logits: Array) -> Array:
    """Return each logit less the log-sum-exp of the others in its row."""
    rows = np.arange(len(logits))
    best = logits.argmax(axis=1)
    total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        others = total + np.log1p(-np.exp(logits - total))
    # For the likeliest class that subtraction would cancel, so its rivals are summed directly.
    rivals = logits.copy()
    rivals[rows, best] = -np.inf
    others[rows, best] = np.logaddexp.reduce(rivals, axis=1)
    log_odds: Array = logits - others
    return log_odds
