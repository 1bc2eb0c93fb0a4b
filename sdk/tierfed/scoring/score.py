"""The figures that say how good a model is."""

from msgspec.structs import replace

from tierfed.util.record import Record


class Score(Record, frozen=True, kw_only=True):
    """A score says how good one model is on one set of samples.

    A figure is None if it is unknown, or means nothing for the task.
    """

    accuracy: float | None = None
    rmse: float | None = None
    perplexity: float | None = None
    threshold: float | None = None
    """The anomaly score above which an autoencoder calls a sample anomalous."""
    balanced_accuracy: float | None = None
    """The mean of `recall`. For labels, the mean of each one's own, over the samples with it and those without."""
    f1: float | None = None
    """The mean F1 over the classes that occur among the labels or the answers."""
    auc: float | None = None
    """The area under the ROC curve of each class against the rest, as a mean over the classes."""
    baseline: float | None = None
    """The accuracy of always answering the commonest class or token, or each label's commoner value."""
    baseline_rmse: float | None = None
    """The RMSE of always answering the mean."""
    recall: tuple[float | None, ...] | None = None
    """For each class, the share of its samples that were recognised. It is None for a class with no samples."""
    precision: tuple[float | None, ...] | None = None
    """For each class, the share of the answers naming it that were right."""
    confusion: tuple[tuple[int, ...], ...] | None = None
    """Counts of samples, with a row for each true class and a column for each answer."""
    label_confusion: tuple[tuple[tuple[int, int], tuple[int, int]], ...] | None = None
    """For each label, the counts `[[true negatives, false positives], [false negatives, true positives]]`."""

    def class_sizes(self) -> list[int]:
        """Count the samples of each class, or those that have each label."""
        if self.label_confusion:
            return [sum(having) for _, having in self.label_confusion]
        return [sum(row) for row in self.confusion or ()]

    def count_samples(self) -> int:
        """Count the samples behind the figures by class, or return 0 if there are none."""
        return sum(map(sum, self.label_confusion[0] if self.label_confusion else self.confusion or ()))

    def brief(self) -> "Score":
        """Return the score without the figures for each class, which can be large."""
        return replace(self, recall=None, precision=None, confusion=None, label_confusion=None)
