"""The one figure by which a job's models are compared, and whether a model beats a trivial answer."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring.classes import MOST_CLASSES, is_scored_by_class, with_confusion
from tierfed.scoring.score import Score
from tierfed.util.names import suggest

METRICS = ("accuracy", "balanced-accuracy", "f1", "auc")
RECALL = "recall:"
UNEVEN = 4
"""Classes are far from even once the commonest has so many times the samples of the rarest."""
STANDARD_ERRORS = 2
"""A model must beat chance by so many standard errors, or a lucky draw of samples would pass for learning."""
FEWEST_SAMPLES = 20
"""Fewer samples than this cannot tell a classifier from chance."""
_TITLES = {"balanced-accuracy": "balanced accuracy", "f1": "F1", "auc": "AUC", "rmse": "RMSE"}


@dataclass(frozen=True)
class Metric:
    """One of the figures of a `Score`."""

    name: str
    """Its name as the job's `metric` key has it, or `rmse`."""
    label: int | None = None
    """The number of the class whose recall it is."""

    @staticmethod
    def of(key: str | None, schema: Schema, score: Score) -> "Metric":
        """Return the metric that a job's key names, or else the one that suits the samples behind this score."""
        if key is not None:
            check_metric(key, schema)
            return Metric(key, _class_number(key, schema) if key.startswith(RECALL) else None)
        if schema.task == "multi-label":
            return Metric("f1" if is_scored_by_class(schema) else "accuracy")
        if score.accuracy is None and not schema.has_classes:
            return Metric("rmse")
        sizes = [sum(row) for row in score.confusion or () if any(row)]
        is_uneven = bool(sizes) and max(sizes) >= UNEVEN * min(sizes)
        return Metric("balanced-accuracy" if is_uneven else "accuracy")

    @property
    def title(self) -> str:
        if self.name.startswith(RECALL):
            return f"recall of {self.name.removeprefix(RECALL)}"
        return _TITLES.get(self.name, self.name)

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def value(self, score: Score) -> float | None:
        if self.name.startswith(RECALL):
            return score.recall[self.label] if score.recall and self.label is not None else None
        value: float | None = getattr(score, self.name.replace("-", "_"))
        return value

    def show(self, value: float) -> str:
        return f"{value:.4g}" if self.name == "rmse" else f"{value:.1%}"

    def loss(self, value: float, before: float) -> float:
        """Return how much worse a value is than an earlier one: as a difference, or for RMSE as a share."""
        return value / max(before, 1e-30) - 1 if self.name == "rmse" else before - value


def check_metric(key: str | None, schema: Schema) -> None:
    """Refuse a job's `metric` if its task has no such figure."""
    if key is None:
        return
    has_figures_by_class = is_scored_by_class(schema) or schema.task == "autoencoder"
    if schema.task == "regression":
        raise UsageError(f"metric is {key!r}, but a regression goes by its RMSE; remove that key")
    if key != "accuracy" and not has_figures_by_class:
        raise UsageError(f"metric is {key!r}, which needs a classification of up to {MOST_CLASSES} classes or labels")
    if key.startswith(RECALL):
        _class_number(key, schema)


def class_names(schema: Schema) -> tuple[str, ...]:
    """Return the name of each class or label."""
    if schema.task == "autoencoder":
        return ("normal", "anomaly")
    return schema.labels or tuple(map(str, range(schema.outputs)))


def is_telling(score: Score) -> bool:
    """Say whether a classifier's samples are enough, and of enough classes, to tell it from a trivial answer."""
    return not score.class_sizes() or (score.baseline != 1 and score.count_samples() >= FEWEST_SAMPLES)


def triviality(score: Score, metric: Metric, schema: Schema) -> str | None:
    """Say how a model fails to beat an answer that needs no model. Return None if it beats it, or nobody can tell."""
    if score.rmse is not None:
        if score.baseline_rmse and score.rmse >= score.baseline_rmse:
            return f"its RMSE is {score.rmse:.4g}, and always answering the mean gives {score.baseline_rmse:.4g}"
        return None
    if score.confusion:
        return _trivial_classifier(score, metric)
    if score.label_confusion:
        return _trivial_labeller(score)
    baseline = score.baseline or 1 / schema.outputs
    if score.accuracy is not None and score.accuracy <= baseline:
        return f"its accuracy is {score.accuracy:.1%}, and always giving the same answer gives {baseline:.1%}"
    return None


def _trivial_classifier(score: Score, metric: Metric) -> str | None:
    """Say how a classifier fails to beat always answering the commonest class, or return None."""
    confusion = np.array(score.confusion)
    sizes = confusion.sum(axis=1)
    present = sizes > 0
    if not is_telling(score):
        return None
    always_commonest = np.zeros_like(confusion)
    always_commonest[:, sizes.argmax()] = sizes
    trivial = with_confusion(Score(accuracy=score.baseline, auc=0.5), always_commonest)

    # A model that ignores its input recognises each class as often as it gives that answer.
    chance = 1 / present.sum()
    answers = (confusion.sum(axis=0) / confusion.sum())[present]
    standard_error = chance * sqrt((answers * (1 - answers) / sizes[present]).sum())
    margin = min(STANDARD_ERRORS * standard_error, (1 - chance) / 2)
    for measure, needed in ((Metric("balanced-accuracy"), margin), (metric, 0.0)):
        value = measure.value(score)
        bar = measure.value(trivial) if measure.label is None else 0.0
        if value is not None and bar is not None and value <= bar + needed + 1e-9:
            return (
                f"its {measure.title} of {value:.1%} does not clearly beat the {bar:.1%} "
                "of always answering the commonest class"
            )
    return None


def _trivial_labeller(score: Score) -> str | None:
    """Say how a multi-label model fails to beat answers that ignore the input, or return None.

    Those have a balanced accuracy of a half in every label, whether they are always on, always off or random.
    """
    if score.balanced_accuracy is None or not is_telling(score):
        return None
    matrices = np.array([matrix for matrix in score.label_confusion or () if all(map(sum, matrix))])
    sizes = matrices.sum(axis=2)
    on = matrices[:, :, 1].sum(axis=1) / sizes.sum(axis=1)
    standard_error = sqrt((on * (1 - on) * (1 / sizes).sum(axis=1)).sum()) / (2 * len(matrices))
    if score.balanced_accuracy > 0.5 + min(STANDARD_ERRORS * standard_error, 0.25) + 1e-9:
        return None
    return (
        f"its balanced accuracy of {score.balanced_accuracy:.1%} does not clearly beat the 50.0% "
        "of always giving the same answer"
    )


def _class_number(key: str, schema: Schema) -> int:
    names = class_names(schema)
    label = key.removeprefix(RECALL).strip()
    if label not in names:
        raise UsageError(f"metric is {key!r}, but there is no class {label!r}; {suggest(label, names)}")
    return names.index(label)
