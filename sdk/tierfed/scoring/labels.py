"""A multi-label model's results by label.

They are counted and sent as a classifier's are, with an empty confusion matrix. A label is on from a logit of zero,
where the upper half of the bins begins, so its two histograms hold all four of its counts.
"""

from statistics import fmean

import numpy as np
from msgspec.structs import replace

from tierfed.scoring.classes import ClassCounts, histograms
from tierfed.scoring.score import Score
from tierfed.util.arrays import Array, Mask


def are_on(logits: Array) -> Mask:
    """Mark the labels that a model takes to apply."""
    return logits >= 0


def count(logits: Array, applies: Mask, bins: int) -> ClassCounts:
    """Count one batch's results, with so many bins in each histogram."""
    labels = logits.shape[1]
    return ClassCounts(np.zeros((labels, labels), np.int64), histograms(logits.astype(np.float64), applies, bins))


def answers(counts: ClassCounts) -> Array:
    """Return a confusion matrix for each label: rows for samples without and with it, and columns for off and on."""
    off, on = np.split(counts.odds[:, ::-1], [counts.bins // 2], axis=2)
    matrices: Array = np.rint(np.stack([off.sum(axis=2), on.sum(axis=2)], axis=2)).astype(np.int64)
    return matrices


def added_to(score: Score, counts: ClassCounts) -> Score:
    """Return the score with every figure that these counts give."""
    return replace(with_answers(score, answers(counts)), auc=counts.mean_area())


def with_answers(score: Score, matrices: Array) -> Score:
    """Return the score with the figures that follow from each label's confusion matrix."""
    if not matrices.any():
        return score
    recall: list[float | None] = []
    precision: list[float | None] = []
    f1 = []
    balanced = []
    for (rejected, false_alarms), (missed, caught) in matrices.tolist():
        labelled = caught + missed
        answered = caught + false_alarms
        recall.append(caught / labelled if labelled else None)
        precision.append(caught / max(answered, 1) if labelled or answered else None)
        if labelled or answered:
            f1.append(2 * caught / (labelled + answered))
        if labelled and rejected + false_alarms:
            balanced.append((caught / labelled + rejected / (rejected + false_alarms)) / 2)
    return replace(
        score,
        balanced_accuracy=fmean(balanced) if balanced else None,
        f1=fmean(f1) if f1 else None,
        baseline=float(matrices.sum(axis=2).max(axis=1).sum() / matrices.sum()),
        recall=tuple(recall),
        precision=tuple(precision),
        label_confusion=tuple((tuple(lacking), tuple(having)) for lacking, having in matrices.tolist()),
    )
